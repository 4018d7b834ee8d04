// One peer's view, which answers "does my machine matter?".

import { Chart } from "./chart.js";
import { byId, fill, fillTiles, NOT_LOADED, peerName, setPill } from "./dom.js";
import { Events } from "./events.js";
import * as format from "./format.js";
import { isHere, isTraining, stateOf } from "./states.js";

function worthOf(peer, run) {
  if (!peer.samples) return peer.role === "trainer" ? "None of its samples is in the model yet." : null;
  const past = `This machine has computed ${format.percent(peer.share)} of the run's samples.`;
  if (peer.state !== "training" || !isTraining(run) || !peer.speed_share) return past;
  if (run.trainers === 1) return `${past} It is doing all the work now: without it the run would stop.`;
  return `${past} It is doing ${format.percent(peer.speed_share)} of the work now.`;
}

function tilesOf(peer, run) {
  const isChecked = peer.verified != null;
  const score = peer.score == null ? "" : `, score ${format.figure(peer.score)}`;
  const route = peer.reachable ? "others can dial it" : "others cannot dial it";
  const dropped = run.rollbacks ? ", without any that a rollback dropped" : "";
  const uid = peer.uid == null ? "its hotkey has no uid" : `for uid ${peer.uid} of subnet ${run.netuid}`;
  return [
    peer.hotkey ? ["Weight", format.percent(peer.weight), uid] : ["Rank", format.count(peer.rank), "by samples"],
    ["Samples", format.compact(peer.samples), `${format.count(peer.samples)} in the model${dropped}`],
    [
      "Verified",
      format.percent(peer.verified_share),
      isChecked ? `${format.plural(peer.verified, "sample")}${score}` : "the run has no validator",
    ],
    ["Speed", format.figure(peer.samples_per_second), "samples/s, lately"],
    ["Last seen", format.ago(peer.last_seen, run.time), isHere(peer) ? route : null],
    ["Bandwidth", format.figure(peer.bandwidth), peer.bandwidth == null ? "not stated" : "Mbit/s, by its own word"],
  ];
}

function showAbsence(run) {
  const why = "It may not have joined yet, or may have left before any of its samples counted.";
  fill(byId("peer-verdict"), run.isPartial ? NOT_LOADED : "The run does not list this peer.");
  fill(byId("peer-advice"), run.isPartial ? null : why);
}

export class PeerView {
  #events;
  #share;
  #loss;

  constructor(refresh) {
    this.#events = new Events(byId("peer-events"), refresh);
    const chart = (spec) => new Chart(byId("peer-charts"), { group: "peer", empty: "No loss is known.", ...spec });
    this.#share = chart({
      title: "Its share of the samples",
      fromZero: true,
      value: format.percent,
      tick: format.percent,
      series: [{ label: "This peer", colour: "teal", filled: true }],
    });
    this.#loss = chart({
      title: "Loss",
      value: format.loss,
      tick: format.tick,
      series: [
        { label: "The whole run", colour: "grey" },
        { label: "This peer's batches", colour: "amber" },
      ],
    });
  }

  /** Fetches, and returns the function that shows what came. */
  async load(run, get, id) {
    const [peer, showEvents] = await Promise.all([get(`peers/${id}`), this.#events.load(run, get, id)]);
    return () => {
      byId("peer-details").hidden = byId("peer-state").hidden = !peer;
      fill(byId("peer-name"), peerName(peer ?? { peer: id }));
      fill(byId("peer-id"), peer?.hotkey ? `${id}, with the hotkey ${peer.hotkey}` : id);
      if (peer) this.#show(peer, run);
      else showAbsence(run);
      showEvents();
    };
  }

  #show(peer, run) {
    const { label, tone, meaning } = stateOf(peer, run);
    const reason =
      peer.reason &&
      ` ${peer.state === "banned" ? "The reason" : "Its work was last rejected for this"}: ${peer.reason}`;
    setPill(byId("peer-state"), label, tone);
    fill(byId("peer-verdict"), worthOf(peer, run));
    fill(byId("peer-advice"), meaning + reason);
    fillTiles(byId("peer-tiles"), tilesOf(peer, run));
    const { step = [], share = [], loss = [], run_loss: runLoss = [] } = peer.history ?? {};
    const whyNoSteps = run.isPartial ? NOT_LOADED : undefined;
    this.#share.draw(step, [share], whyNoSteps);
    this.#loss.draw(step, [runLoss, loss], whyNoSteps);
  }
}
