// Asks the coordinator every two seconds, and shows the view that the address names.

import { Unreachable } from "./api.js";
import { Connection } from "./connection.js";
import { byId } from "./dom.js";
import { Events } from "./events.js";
import { Generations } from "./generations.js";
import { History } from "./history.js";
import { setUpJoin, showJoin } from "./join.js";
import { Leaderboard } from "./leaderboard.js";
import { PeerView } from "./peer.js";
import { showHeader, showStatus, showSummary } from "./summary.js";

const PAUSE_MS = 2000;

const connection = new Connection();
const runParts = [
  new History(refresh),
  new Generations(),
  new Leaderboard(refresh),
  new Events(byId("events"), refresh),
];
const peerView = new PeerView(refresh);
let timer;
let turns = 0;
let shown = null;
let scrollOfTheRun = 0;

/** A later call takes the place of one that is still waiting, so that a slow answer never undoes a newer one. */
async function refresh() {
  const turn = ++turns;
  clearTimeout(timer);
  try {
    // A dead link may take seconds to fail, and a click should not wait for that.
    if (connection.outage) await showCached(turn);
    const run = await connection.poll();
    await (run ? showLive(turn, run) : showCached(turn));
  } catch (error) {
    if (!(error instanceof Unreachable)) throw error;
    if (turn === turns) {
      connection.lose();
      await showCached(turn);
    }
  } finally {
    if (turn === turns) timer = setTimeout(refresh, PAUSE_MS);
  }
}

async function showLive(turn, run) {
  const { cache } = connection;
  if (run.phase === "finished") {
    await Promise.all([cache.complete(run.final_revision), load(turn, run, cache.fetch)]);
    return;
  }
  // A hidden tab goes on asking for the run, or it would miss the end, but it draws nothing.
  if (document.hidden) showHeader(run);
  else await load(turn, run, cache.fetch);
  await cache.refresh();
}

async function showCached(turn) {
  const run = connection.lastRun;
  if (run) await load(turn, run, connection.cache.recall);
  else showStatus({ phase: "disconnected" });
}

async function load(turn, run, get) {
  const peer = location.hash.match(/^#peer\/(\w+)$/)?.[1];
  const parts = await Promise.all((peer ? [peerView] : runParts).map((part) => part.load(run, get, peer)));
  if (turn === turns) show(run, peer, parts);
}

function show(run, peer, parts) {
  const hasMoved = shown && shown.peer !== peer;
  if (hasMoved && !shown.peer) scrollOfTheRun = scrollY;
  shown = { peer };
  byId("run-view").hidden = Boolean(peer);
  byId("peer-view").hidden = !peer;
  byId("people").hidden = !run.leader;
  showHeader(run);
  showSummary(run);
  showJoin(run);
  parts.forEach((showPart) => showPart());
  if (hasMoved) {
    scrollTo(0, peer ? 0 : scrollOfTheRun);
    if (peer) byId("peer-name").focus({ preventScroll: true });
  }
}

history.scrollRestoration = "manual";
setUpJoin();
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
