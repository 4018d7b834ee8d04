// Follows the coordinator through restarts and outages, and says what the page should show of the run.

import { get } from "./api.js";
import { Cache } from "./cache.js";
import { isTraining } from "./states.js";

// A page that has not asked for this long was frozen by the browser, or its machine was asleep.
const ASLEEP_MS = 30_000;

// A coordinator that is still starting answers, but knows nothing of the run yet.
const hasFigures = (run) => run.leader != null || run.phase === "watching";

/** Whether what the page kept of `before` still holds in `run`. */
function continues(run, before) {
  const isReopened = before.phase === "finished" && run.phase !== "finished";
  return !isReopened && ["run_id", "coordinator", "rollbacks"].every((key) => run[key] === before[key]);
}

export class Connection {
  cache = new Cache();
  /** While there are no fresh figures, it is "restarting", "disconnected", "overdue" or "finished". */
  outage = null;
  // The last run that had figures, and when it came by this machine's clock.
  #last = null;

  /** Gives the run, or null if the coordinator is starting again and the last figures should stay. */
  async poll() {
    const run = await get("run");
    if (!hasFigures(run) && this.#last) {
      this.outage = "restarting";
      return null;
    }
    this.outage = null;
    if (!hasFigures(run)) return { ...run, isPartial: true };
    if (!this.#last || !continues(run, this.#last.run)) this.cache = new Cache();
    this.#last = { run, at: new Date() };
    return run;
  }

  /** Call it when the coordinator does not answer. */
  lose() {
    const { run, at } = this.#last ?? {};
    const silence = Date.now() - at;
    const missedTheEnd = run && isTraining(run) && run.seconds_left != null && silence > 1000 * run.seconds_left;
    if (run?.phase === "finished") this.outage = "finished";
    else if (!this.outage && missedTheEnd && silence > ASLEEP_MS) this.outage = "overdue";
    else if (this.outage !== "overdue") this.outage = "disconnected";
  }

  /** The last run with the outage as its phase, or null if there has been none. */
  get lastRun() {
    if (!this.#last) return null;
    const { run, at } = this.#last;
    const time = run.time + (Date.now() - at) / 1000;
    return { ...run, time, phase: this.outage, cachedAt: at, isPartial: !this.cache.isComplete };
  }
}
