// One chart by step, in a card, with a legend that shows the values under the cursor or else the latest.

import { el, fill } from "./dom.js";
import * as format from "./format.js";

const HEIGHT = 190;
const WHOLE_NUMBERS = Array.from({ length: 16 }, (_, power) => [1, 2, 5].map((each) => each * 10 ** power)).flat();

// Asked for at each drawing, so that the colours follow the theme.
const colour =
  (name, alpha = "") =>
  () =>
    getComputedStyle(document.body).getPropertyValue(`--${name}`).trim() + alpha;

export class Chart {
  card;
  #spec;
  #plot = null;
  #columns = [];
  #where = el("span", { class: "muted" });
  #legend = el("div", { class: "legend" });
  #empty = el("p", { class: "empty" });
  #area = el("div", { class: "plot blank", role: "img" }, this.#empty);

  /**
   * `spec` has `title`, `series`, `value` and `tick` (formats), `empty` (what to say without data) and `group` (charts
   * that share a cursor); and may have `wide`, `stacked`, `fromZero`, `whole`, `top()` and `onZoom(first, last)`.
   * A series has `label` and `colour`, and may be `filled`, `dotted`, `dashed` or `stepped`. Two that are an `edge`
   * come last, and shade the space between them.
   */
  constructor(parent, spec) {
    this.#spec = spec;
    const title = el("h3", {}, spec.title, this.#where);
    this.card = el("section", { class: `card chart${spec.wide ? " wide" : ""}` }, title, this.#legend, this.#area);
    parent.append(this.card);
    this.#area.setAttribute("aria-label", `${spec.title}, by step`);
    this.draw([], []);
    new ResizeObserver(() => this.#area.clientWidth && this.#plot?.setSize(this.#size())).observe(this.#area);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#plot?.redraw());
  }

  /** `columns` has the values of each series, at `steps`. `whyNoSteps` is shown if there are none. */
  draw(steps, columns, whyNoSteps = "This chart starts with the first step.") {
    const isBlank = !columns.some((column) => column.some((value) => value != null));
    this.#area.classList.toggle("blank", isBlank);
    this.#empty.hidden = !isBlank;
    fill(this.#empty, steps.length ? this.#spec.empty : whyNoSteps);
    this.#columns = isBlank ? [] : columns;
    if (!isBlank) {
      const data = [steps, ...(this.#spec.stacked ? stack(columns).reverse() : columns)];
      if (this.#plot) this.#plot.setData(data);
      else this.#plot = new uPlot(this.#options(), data, this.#area);
    }
    this.#showValues(isBlank ? null : this.#plot.cursor.idx);
  }

  #size() {
    return { width: this.#area.clientWidth, height: HEIGHT };
  }

  #showValues(index) {
    const steps = this.#plot?.data[0];
    fill(this.#where, index == null ? null : `step ${format.count(steps[index])}`);
    const entries = this.#spec.series.map((series, number) => {
      const column = this.#columns[number] ?? [];
      const latest = column.findLast((value) => value != null);
      if (series.edge || latest == null) return null;
      const swatch = el("i");
      swatch.style.background = `var(--${series.colour})`;
      return el(
        "span",
        {},
        swatch,
        series.label,
        el("b", {}, this.#spec.value(index == null ? latest : column[index])),
      );
    });
    fill(this.#legend, ...entries);
  }

  #options() {
    const spec = this.#spec;
    const axis = {
      stroke: colour("muted"),
      font: `11px ${getComputedStyle(document.body).fontFamily}`,
      ticks: { show: false },
    };
    const series = spec.series.map((each) => lineOf(each, spec.stacked));
    const last = series.length;
    const fromZero = (plot, low, high) => [0, 1.08 * (spec.top?.() || high || 1)];
    return {
      ...this.#size(),
      padding: [10, 14, 0, 0],
      legend: { show: false },
      cursor: {
        y: false,
        points: { show: false },
        sync: { key: spec.group },
        drag: { x: Boolean(spec.onZoom), setScale: false, dist: 8 },
        bind: { dblclick: () => null },
      },
      scales: {
        x: { time: false, range: (plot, low, high) => (low < high ? [low, high] : [Math.max(0, low - 1), low + 1]) },
        y: spec.fromZero ? { range: fromZero } : {},
      },
      axes: [
        {
          ...axis,
          size: 28,
          space: 64,
          grid: { show: false },
          incrs: WHOLE_NUMBERS,
          values: (plot, at) => at.map(format.tick),
        },
        {
          ...axis,
          space: 26,
          size: (plot, labels) => 16 + 6.2 * Math.max(3, ...(labels ?? []).map((label) => label.length)),
          grid: { stroke: colour("line"), width: 1 },
          values: (plot, at) => at.map(spec.tick),
          ...(spec.whole ? { incrs: WHOLE_NUMBERS } : {}),
        },
      ],
      series: [{}, ...(spec.stacked ? series.reverse() : series)],
      bands: spec.series.at(-1).edge
        ? [{ series: [last - 1, last], fill: colour(spec.series.at(-1).colour, "33") }]
        : [],
      hooks: {
        setCursor: [(plot) => this.#showValues(plot.cursor.idx)],
        setSelect: [(plot) => this.#zoom(plot)],
      },
    };
  }

  #zoom(plot) {
    const { left, width } = plot.select;
    plot.setSelect({ width: 0, height: 0 }, false);
    if (width) this.#spec.onZoom?.(Math.floor(plot.posToVal(left, "x")), Math.ceil(plot.posToVal(left + width, "x")));
  }
}

function lineOf(series, isStacked) {
  const stroke = colour(series.colour);
  // A value without neighbours makes no line, so it gets a dot.
  const dots = (plot, number) => {
    const values = plot.data[number];
    // Null is a gap in the line. Undefined is only a step that another series has.
    const own = [...values.keys()].filter((index) => values[index] !== undefined);
    if (series.dotted) return own.length <= 40 ? own : null;
    const has = (place) => values[own[place]] != null;
    return own.filter((index, place) => has(place) && !has(place - 1) && !has(place + 1));
  };
  return {
    stroke,
    width: series.edge || isStacked ? 0 : 1.75,
    dash: series.dashed ? [5, 4] : undefined,
    fill: isStacked ? stroke : series.filled ? colour(series.colour, "22") : undefined,
    paths: series.stepped || isStacked ? uPlot.paths.stepped({ align: -1 }) : undefined,
    points: { show: false, filter: series.edge ? null : dots, size: series.dotted ? 7 : 4, width: 0, fill: stroke },
  };
}

/** Each column, on top of those before it. */
function stack(columns) {
  let sums = [];
  return columns.map(
    (column) => (sums = column.map((value, index) => (value == null ? null : value + (sums[index] ?? 0)))),
  );
}
