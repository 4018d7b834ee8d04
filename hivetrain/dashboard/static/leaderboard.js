// The peers, a page at a time. The coordinator searches and sorts, so the page's work does not grow with the run.

import { byId, el, fill, NOT_LOADED, peerLink } from "./dom.js";
import * as format from "./format.js";
import { isHere, stateOf } from "./states.js";

const PAGE = 20;
// A phone has no headings over the columns, so `before` and `after` say what a figure is.
const COLUMNS = [
  { style: "rank", label: "#", cell: (peer) => [peer.rank == null ? "" : String(peer.rank)] },
  { key: "name", label: "Name", rises: true, cell: (peer) => [peerLink(peer), ...hotkeyOf(peer)] },
  {
    key: "weight",
    label: "Weight",
    after: "of the weight",
    onlyInSubnet: true,
    cell: (peer) => (peer.weight == null ? null : [format.percent(peer.weight)]),
  },
  {
    key: "samples",
    label: "Samples",
    after: "samples",
    cell: ({ role, samples, share }) => {
      if (role !== "trainer" && !samples) return null;
      return [(samples < 1e7 ? format.count : format.compact)(samples), el("small", {}, format.percent(share))];
    },
  },
  {
    key: "verified_share",
    label: "Verified",
    after: "verified",
    cell: (peer) => (peer.verified_share == null ? null : [format.percent(peer.verified_share)]),
  },
  {
    key: "samples_per_second",
    label: "Samples/s",
    after: "a second",
    cell: (peer) => (peer.role === "trainer" && isHere(peer) ? [format.figure(peer.samples_per_second)] : null),
  },
  {
    key: "last_seen",
    label: "Last seen",
    before: "seen",
    cell: (peer, run) => (peer.last_seen == null ? null : [format.ago(peer.last_seen, run.time)]),
  },
  {
    key: "state",
    style: "status",
    label: "State",
    rises: true,
    cell: (peer, run) => {
      const { label, tone } = stateOf(peer, run);
      return [el("span", { class: "state", "data-tone": tone }, label)];
    },
  },
];

const isShown = (column, run) => !column.onlyInSubnet || run.netuid != null;

function hotkeyOf({ hotkey, uid }) {
  const text = hotkey && `${uid == null ? "no uid" : `uid ${uid}`}, ${hotkey.slice(0, 6)}…`;
  return hotkey ? [el("span", { class: "hotkey muted", title: hotkey }, text)] : [];
}

function rowOf(peer, run) {
  const cells = COLUMNS.filter((column) => isShown(column, run)).map(({ key, style = key, before, after, cell }) => {
    const content = cell(peer, run);
    const words = content ? { "data-before": before, "data-after": after } : { "data-blank": "" };
    return el("td", { class: style, ...words }, ...(content ?? [format.DASH]));
  });
  return el("tr", {}, ...cells);
}

export class Leaderboard {
  #query = { search: "", sort: "samples", reverse: false, offset: 0, limit: PAGE };
  #headings;

  constructor(refresh) {
    const change = (changes) => {
      this.#query = { ...this.#query, offset: 0, ...changes };
      refresh();
    };
    this.#headings = COLUMNS.map(({ key, style = key, label }) => {
      const onclick = () => change({ sort: key, reverse: key === this.#query.sort && !this.#query.reverse });
      return el("th", { class: style, scope: "col" }, key ? el("button", { onclick }, label) : label);
    });
    byId("search").addEventListener("input", (event) => change({ search: event.target.value }));
    const [previous, next] = byId("pager").querySelectorAll("button");
    previous.addEventListener("click", () => change({ offset: Math.max(0, this.#query.offset - PAGE) }));
    next.addEventListener("click", () => change({ offset: this.#query.offset + PAGE }));
  }

  /** Fetches, and returns the function that shows what came. */
  async load(run, get) {
    const query = this.#query;
    const page = await get("peers", query);
    if (query.offset && !page.peers.length) {
      this.#query = { ...this.#query, offset: 0 };
      return this.load(run, get);
    }
    return () => this.#show(query, page, run);
  }

  #show({ sort, reverse, offset }, { total, matching, peers }, run) {
    COLUMNS.forEach(({ key, rises = false }, index) => {
      this.#headings[index].ariaSort = key !== sort ? null : rises === reverse ? "descending" : "ascending";
    });
    const table = byId("leaderboard");
    const headings = this.#headings.filter((_, index) => isShown(COLUMNS[index], run));
    // Replacing them at each refresh would take the keyboard's focus off a heading.
    if (table.tHead.rows[0].cells.length !== headings.length) table.tHead.rows[0].replaceChildren(...headings);
    fill(table.tBodies[0], ...peers.map((peer) => rowOf(peer, run)));
    table.hidden = !matching;
    byId("no-peers").hidden = matching > 0;
    const nobody = total ? "No peer has that name or id." : "Peers appear here as they join.";
    fill(byId("no-peers"), run.isPartial ? NOT_LOADED : nobody);
    const pager = byId("pager");
    const [place, previous, next] = pager.children;
    pager.hidden = matching <= PAGE;
    fill(place, `${format.count(offset + 1)} to ${format.count(offset + peers.length)} of ${format.count(matching)}`);
    previous.disabled = !offset;
    next.disabled = offset + PAGE >= matching;
  }
}
