// A list of events, the newest first.

import { choices, el, fill, NOT_LOADED, peerLink } from "./dom.js";
import * as format from "./format.js";

const FIRST_SHOWN = 8;
const MOST_SHOWN = 1000;
const FILTERS = {
  All: [],
  Peers: ["join", "leave", "ban", "unban"],
  Run: ["start", "finish", "failover", "rollback", "order", "pause", "resume"],
  Saves: ["checkpoint", "push"],
};
const TONES = {
  join: "good",
  finish: "good",
  push: "good",
  resume: "good",
  ban: "bad",
  rollback: "bad",
  failover: "wait",
  pause: "wait",
  order: "wait",
};

function itemOf(event, run) {
  const isLink = /^https?:\/\//.test(event.url ?? "");
  const text = isLink ? el("a", { href: event.url, target: "_blank", rel: "noopener" }, `${event.text} ↗`) : event.text;
  const when = `${format.ago(event.time, run.time)} · step ${format.count(event.step)}`;
  return el(
    "li",
    { "data-tone": TONES[event.kind] ?? "plain" },
    el("p", {}, ...(event.peer ? [peerLink(event), " "] : []), text),
    el("time", { title: new Date(1000 * event.time).toLocaleString() }, when),
  );
}

export class Events {
  #kind = [];
  #limit = FIRST_SHOWN;
  #list = el("ol", { class: "feed" });
  #empty = el("p", { class: "empty" });
  #more = el("button", { class: "more", hidden: "" }, "Show earlier");

  constructor(card, refresh) {
    card.append(this.#list, this.#empty, this.#more);
    this.#more.addEventListener("click", () => {
      this.#limit = Math.min(MOST_SHOWN, 4 * this.#limit);
      refresh();
    });
    const filters = card.querySelector(".choices");
    if (!filters) return;
    choices(filters, FILTERS, (kind) => {
      [this.#kind, this.#limit] = [kind, FIRST_SHOWN];
      refresh();
    });
  }

  /** Fetches, and returns the function that shows what came. */
  async load(run, get, peer) {
    const { events, more } = await get("events", { kind: this.#kind, limit: this.#limit, peer });
    return () => {
      fill(this.#list, ...events.map((event) => itemOf(event, run)));
      const nothing = this.#kind.length ? "Nothing of this kind has happened yet." : "Nothing has happened yet.";
      fill(this.#empty, run.isPartial ? NOT_LOADED : nothing);
      this.#empty.hidden = events.length > 0;
      this.#more.hidden = !more || events.length >= MOST_SHOWN;
    };
  }
}
