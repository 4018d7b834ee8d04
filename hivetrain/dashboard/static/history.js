// The run's charts, and the choice of which steps they show.

import { Chart } from "./chart.js";
import { byId, choices, fill, NOT_LOADED } from "./dom.js";
import * as format from "./format.js";
import { Scores } from "./scores.js";

const PHASES = { computing: "teal", encoding: "violet", exchanging: "amber", idle: "grey" };
const UNKNOWN = "This run does not report it.";

export class History {
  #range = {};
  #press;
  // Which run, after how many rollbacks, the range was chosen in.
  #branch = null;
  #drawn = null;
  #longRound = 0;
  #charts;
  #scores;

  constructor(refresh) {
    const show = (range) => {
      this.#range = range;
      refresh();
    };
    this.#press = choices(
      byId("ranges"),
      { All: {}, "Last 1,000": { recent: 1000 }, "Last 100": { recent: 100 } },
      show,
    );
    const onZoom = (first, last) => {
      this.#press(null);
      show({ first, last });
    };
    const chart = (spec, parent = byId("charts")) =>
      new Chart(parent, { group: "run", onZoom, empty: UNKNOWN, fromZero: true, tick: format.tick, ...spec });
    this.#scores = new Scores(chart);
    this.#charts = {
      loss: chart({
        title: "Loss",
        wide: true,
        fromZero: false,
        value: format.loss,
        empty: "No peer reports a loss. In your own loop, pass loss= to step().",
        series: [
          { label: "Training", colour: "amber" },
          { label: "Held out", colour: "blue", dotted: true },
          { edge: true, colour: "amber" },
          { edge: true, colour: "amber" },
        ],
      }),
      speed: chart({
        title: "Throughput",
        value: format.figure,
        series: [{ label: "Samples a second", colour: "teal", filled: true }],
      }),
      peers: chart({
        title: "Peers",
        value: format.figure,
        whole: true,
        series: [{ label: "In the run", colour: "violet", filled: true, stepped: true }],
      }),
      time: chart({
        title: "Where each round's time went",
        stacked: true,
        value: format.seconds,
        tick: format.seconds,
        // One pause or slow start would flatten every other round, so those may run off the top.
        top: () => this.#longRound,
        series: Object.entries(PHASES).map(([phase, colour]) => ({
          label: phase[0].toUpperCase() + phase.slice(1),
          colour,
        })),
      }),
      bytes: chart({
        title: "Traffic so far",
        value: format.bytes,
        tick: format.bytes,
        series: [
          { label: "Sent", colour: "blue", filled: true },
          { label: "Without compression", colour: "grey", dashed: true },
        ],
      }),
    };
  }

  /** Fetches, and returns the function that shows what came. */
  async load(run, get) {
    const branch = JSON.stringify([run.run_id, run.rollbacks]);
    if (this.#isZoomed && branch !== this.#branch) this.#resetZoom();
    this.#branch = branch;
    const { recent, first = recent && Math.max(0, run.step - recent + 1), last } = this.#range;
    const query = { first, last, points: innerWidth < 760 ? 200 : 400 };
    const wanted = JSON.stringify([run.coordinator, run.term, run.step, run.history_revision, branch, query]);
    if (wanted === this.#drawn) return () => {};
    const history = await get("history", query);
    // Steps can also go without a rollback, as when a new leader lacks the last ones.
    if (this.#isZoomed && !history?.step.length) {
      this.#resetZoom();
      return this.load(run, get);
    }
    return () => {
      // What is drawn without the coordinator's figures is drawn again once it gives them.
      this.#drawn = run.isPartial ? null : wanted;
      if (history?.step.length || history?.held_out.step.length) this.#draw(history);
      else this.#clear(run.isPartial ? NOT_LOADED : undefined);
      this.#scores.draw(history?.held_out_scores ?? {});
    };
  }

  get #isZoomed() {
    return this.#range.last != null;
  }

  #resetZoom() {
    this.#range = {};
    this.#press("All");
  }

  #clear(why) {
    for (const chart of Object.values(this.#charts)) chart.draw([], [], why);
    fill(byId("range-note"));
  }

  #draw(history) {
    const { step, held_out: heldOut, total_bytes_sent: sent, total_bytes_saved: saved } = history;
    const charts = this.#charts;
    // The untrained model's loss would set the scale for the whole run.
    const highest = step[0] <= history.steps_per_point ? history.loss_max.with(0, history.loss[0]) : history.loss_max;
    const [steps, loss, most, least, scores] = uPlot.join([
      [step, history.loss, highest, history.loss_min],
      [heldOut.step, heldOut.loss],
    ]);
    charts.loss.draw(steps, [loss, scores, most, least]);
    charts.speed.draw(step, [history.samples_per_second]);
    charts.peers.draw(step, [history.alive_peers]);
    const phases = Object.keys(PHASES).map((phase) => history[`${phase}_seconds`]);
    const busy = step.map((_, index) => phases[0][index] + phases[1][index] + phases[2][index]).sort((a, b) => b - a);
    this.#longRound = Math.min(busy[0], 1.3 * busy[Math.floor(busy.length / 50)]);
    charts.time.draw(step, phases);
    charts.bytes.draw(step, [sent, sent.map((bytes, index) => (saved[index] == null ? null : bytes + saved[index]))]);
    const grain =
      history.steps_per_point > 1 ? `Each point is the mean of ${format.count(history.steps_per_point)} steps. ` : "";
    fill(byId("range-note"), step.length > 1 ? `${grain}Drag across a chart to zoom.` : null);
  }
}
