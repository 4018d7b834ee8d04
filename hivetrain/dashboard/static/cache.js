// Keeps the coordinator's answers, and gives them again while it is away, so that links and search go on working.

import { get } from "./api.js";
import { searchPeers } from "./search.js";

// A page may stay open for weeks, so it keeps only this many of the events that it has shown.
const MOST_EVENTS = 1000;
const REFRESH_MS = 60_000;

/** The points of `series` that lie in a range of steps. */
function within(series, first, last) {
  const isShown = (_, index) => series.step[index] >= first && series.step[index] <= last;
  const cut = (column) => (Array.isArray(column) ? column.filter(isShown) : column);
  return Object.fromEntries(Object.entries(series).map(([name, column]) => [name, cut(column)]));
}

export class Cache {
  #history = null;
  #peers = new Map();
  #events = [];
  #generations = null;
  #refreshedAt = 0;
  #finalRevision = null;
  /** Whether it holds the whole of a finished run, and not only what the page has shown. */
  isComplete = false;

  /** Asks the coordinator, and keeps the answer. */
  fetch = async (path, query = {}) => {
    const answer = await get(path, query);
    if (!this.isComplete) this.#keep(path, query, answer);
    return answer;
  };

  /** Answers as the coordinator would, from what has been kept. It gives null for what it lacks. */
  recall = async (path, query = {}) => {
    if (path === "peers") return searchPeers([...this.#peers.values()], query);
    if (path === "events") return this.#recallEvents(query);
    if (path === "history") return this.#recallHistory(query);
    if (path === "generations") return this.#generations;
    return this.#peers.get(path.replace("peers/", "")) ?? null;
  };

  /** Once a minute, fetches the run's view if the page is not doing so, as in a peer's view or a hidden tab. */
  async refresh() {
    if (Date.now() < this.#refreshedAt + REFRESH_MS) return;
    await Promise.all(["history", "peers", "events", "generations"].map((path) => this.fetch(path)));
  }

  /** Fetches the whole of a finished run, once for each `revision`. */
  async complete(revision) {
    if (revision === this.#finalRevision) return;
    this.#finalRevision = revision;
    try {
      const { history, peers, events, generations } = await get("final");
      if (revision !== this.#finalRevision) return;
      this.#history = history;
      this.#peers = new Map(peers.map((peer) => [peer.peer, peer]));
      this.#events = events;
      this.#generations = generations;
      this.isComplete = true;
    } catch (error) {
      this.#finalRevision = null;
      throw error;
    }
  }

  #keep(path, query, answer) {
    if (path === "history") {
      if (query.first == null) [this.#history, this.#refreshedAt] = [answer, Date.now()];
    } else if (path === "events") {
      const events = new Map([...this.#events, ...answer.events].map((event) => [event.id, event]));
      this.#events = [...events.values()].sort((one, other) => other.id - one.id).slice(0, MOST_EVENTS);
    } else if (path === "generations") {
      this.#generations = answer;
    } else if (answer) {
      const peers = answer.peers ?? [answer];
      const updated = peers.map((peer) => ({ ...this.#peers.get(peer.peer), ...peer }));
      if (peers.length === answer.total) this.#peers.clear();
      for (const peer of updated) this.#peers.set(peer.peer, peer);
    }
  }

  #recallEvents({ kind, peer, limit }) {
    const isWanted = (event) => (!kind.length || kind.includes(event.kind)) && (!peer || event.peer === peer);
    const found = this.#events.filter(isWanted);
    return { events: found.slice(0, limit), more: found.length > limit };
  }

  #recallHistory({ first = 0, last = Infinity }) {
    const history = this.#history;
    if (!history) return null;
    const cut = (series) => within(series, first, last);
    const scores = Object.entries(history.held_out_scores).map(([name, series]) => [name, cut(series)]);
    return { ...cut(history), held_out: cut(history.held_out), held_out_scores: Object.fromEntries(scores) };
  }
}
