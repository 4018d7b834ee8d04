// One peer's view, which answers "does my machine matter?".

import { get } from "./api.js";
import { Chart } from "./chart.js";
import { byId, fill, fillTiles, peerName, setPill } from "./dom.js";
import { Events } from "./events.js";
import * as format from "./format.js";
import { isHere, stateOf } from "./states.js";

function worthOf(peer, run) {
  if (!peer.samples) return peer.role === "trainer" ? "None of its samples is in the model yet." : null;
  const past = `This machine has computed ${format.percent(peer.share)} of the run's samples.`;
  const share = peer.samples_per_second / run.samples_per_second;
  if (peer.state !== "training" || run.phase === "finished" || !(share > 0)) return past;
  if (share > 0.999) return `${past} It is doing all the work now: without it the run would stop.`;
  return `${past} It is doing ${format.percent(share)} of the work now.`;
}

function tilesOf(peer, run) {
  const isChecked = peer.verified != null;
  const score = peer.score == null ? "" : `, score ${format.figure(peer.score)}`;
  const route = peer.reachable ? "others can dial it" : "others cannot dial it";
  return [
    ["Rank", format.count(peer.rank), "by samples"],
    ["Samples", format.compact(peer.samples), `${format.count(peer.samples)} in the model`],
    [
      "Verified",
      format.percent(peer.verified_share),
      isChecked ? `${format.plural(peer.verified, "sample")}${score}` : "the run has no validator",
    ],
    ["Speed", format.figure(peer.samples_per_second), "samples/s, lately"],
    ["Last seen", peer.leads ? "just now" : format.ago(peer.last_seen, run.time), isHere(peer) ? route : null],
    ["Bandwidth", format.figure(peer.bandwidth), peer.bandwidth == null ? "not stated" : "Mbit/s, by its own word"],
  ];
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
  async load(run, id) {
    const [peer, showEvents] = await Promise.all([get(`peers/${id}`), this.#events.load(run, id)]);
    return () => {
      byId("peer-details").hidden = byId("peer-state").hidden = !peer;
      fill(byId("peer-name"), peerName(peer ?? { peer: id }));
      fill(byId("peer-id"), id);
      fill(byId("peer-verdict"), peer ? worthOf(peer, run) : "The run does not list this peer.");
      fill(byId("peer-advice"), "It may not have joined yet, or may have left before any of its samples counted.");
      if (peer) this.#show(peer, run);
      showEvents();
    };
  }

  #show(peer, run) {
    const { label, tone, meaning } = stateOf(peer);
    const reason =
      peer.reason &&
      ` ${peer.state === "banned" ? "The reason" : "Its work was last rejected for this"}: ${peer.reason}`;
    setPill(byId("peer-state"), label, tone);
    fill(byId("peer-advice"), meaning + reason);
    fillTiles(byId("peer-tiles"), tilesOf(peer, run));
    const { step, share, loss, run_loss: runLoss } = peer.history;
    this.#share.draw(step, [share]);
    this.#loss.draw(step, [runLoss, loss]);
  }
}
