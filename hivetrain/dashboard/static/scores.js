// A chart for each held-out score, whatever the task calls it.

import { byId } from "./dom.js";
import * as format from "./format.js";

export class Scores {
  #charts = new Map();
  #makeChart;

  /** `makeChart(spec, parent)` gives a chart that zooms with the run's others. */
  constructor(makeChart) {
    this.#makeChart = makeChart;
  }

  /** `scores` has a list of `step` and one of `value` under each name. */
  draw(scores) {
    // The loss alone needs no chart here, since it is also drawn beside the training loss.
    const names = Object.keys(scores).some((name) => name !== "loss") ? Object.keys(scores) : [];
    byId("scores").hidden = !names.length;
    for (const name of names) {
      if (!this.#charts.has(name)) this.#charts.set(name, this.#chartOf(name));
      this.#charts.get(name).draw(scores[name].step, [scores[name].value], "None of these steps was scored.");
    }
    for (const [name, chart] of this.#charts) chart.card.hidden = !names.includes(name);
  }

  #chartOf(name) {
    const title = format.words(name).replace(/^./u, (first) => first.toUpperCase());
    const series = [{ label: "Held out", colour: "blue", dotted: true }];
    return this.#makeChart({ title, series, fromZero: false, value: format.loss }, byId("score-charts"));
  }
}
