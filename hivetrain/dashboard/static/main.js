// Asks the coordinator every two seconds while the tab is visible, and shows the view that the address names.

import { get, Unreachable } from "./api.js";
import { byId, fill, setPill } from "./dom.js";
import { Events } from "./events.js";
import * as format from "./format.js";
import { History } from "./history.js";
import { setUpJoin, showJoin } from "./join.js";
import { Leaderboard } from "./leaderboard.js";
import { PeerView } from "./peer.js";
import { showHeader, showSummary } from "./summary.js";

const PAUSE_MS = 2000;

const runParts = [new History(refresh), new Leaderboard(refresh), new Events(byId("events"), refresh)];
const peerView = new PeerView(refresh);
let timer;
let turns = 0;
// The last answer that was shown, and when.
let shown = null;
let scrollOfTheRun = 0;

/** A later call takes the place of one that is still waiting, so that a slow answer never undoes a newer one. */
async function refresh() {
  const turn = ++turns;
  clearTimeout(timer);
  try {
    const peer = location.hash.match(/^#peer\/(\w+)$/)?.[1];
    const run = await get("run");
    const parts = await Promise.all(peer ? [peerView.load(run, peer)] : runParts.map((part) => part.load(run)));
    if (turn === turns) show(run, peer, parts);
  } catch (error) {
    if (!(error instanceof Unreachable)) throw error;
    if (turn === turns) showLoss();
  } finally {
    if (turn === turns && !document.hidden) timer = setTimeout(refresh, PAUSE_MS);
  }
}

function show(run, peer, parts) {
  const hasMoved = shown && shown.peer !== peer;
  if (hasMoved && !shown.peer) scrollOfTheRun = scrollY;
  shown = { run, peer, at: new Date() };
  document.body.classList.remove("stale");
  byId("offline").hidden = true;
  byId("run-view").hidden = Boolean(peer);
  byId("peer-view").hidden = !peer;
  byId("people").hidden = run.phase === "watching";
  showHeader(run);
  showSummary(run);
  showJoin(run);
  parts.forEach((showPart) => showPart());
  if (hasMoved) {
    scrollTo(0, peer ? 0 : scrollOfTheRun);
    if (peer) byId("peer-name").focus({ preventScroll: true });
  }
}

function showLoss() {
  if (shown?.run.phase === "finished") {
    fill(byId("verdict"), "The run has finished, and its coordinator has exited. These are the final figures.");
    return;
  }
  const since = shown ? `These figures are from ${format.clock(shown.at)}. ` : "";
  fill(byId("offline"), `Cannot reach the coordinator. ${since}This page keeps trying.`);
  fill(byId("verdict"), "The coordinator has stopped, or the network is down.");
  byId("offline").hidden = false;
  document.body.classList.add("stale");
  setPill(byId("phase"), "Disconnected", "bad");
}

history.scrollRestoration = "manual";
setUpJoin();
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
