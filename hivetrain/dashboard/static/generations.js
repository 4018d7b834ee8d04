// What the model wrote for a few held-out prompts, at its newest evaluation.

import { byId, el, fill } from "./dom.js";
import * as format from "./format.js";

// A long text scrolls, so it takes the keyboard's focus.
const part = (label, text) => el("div", {}, el("h3", {}, label), el("p", { tabindex: 0 }, text));

export class Generations {
  #shown = null;

  /** Fetches, and returns the function that shows what came. */
  async load(run, get) {
    const wanted = JSON.stringify([run.run_id, run.coordinator, run.term, run.rollbacks, run.generations_revision]);
    if (wanted === this.#shown) return () => {};
    const { step, generations = [] } = (await get("generations")) ?? {};
    return () => {
      // What is shown without the coordinator is asked for again once it is back.
      this.#shown = run.isPartial ? null : wanted;
      byId("generations").hidden = !generations.length;
      fill(byId("generations-step"), `at step ${format.count(step)}`);
      const item = ({ prompt, completion }) => el("li", {}, part("Prompt", prompt), part("Completion", completion));
      fill(byId("generations").querySelector("ol"), ...generations.map(item));
    };
  }
}
