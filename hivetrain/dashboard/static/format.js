// Numbers as people read them. Each gives a dash for what is unknown.

export const DASH = "–";

const known = (format) => (value) => (value == null ? DASH : format(value));
const styled = (options) => known(new Intl.NumberFormat("en", options).format);

export const count = styled({ maximumFractionDigits: 0 });
export const compact = styled({ notation: "compact", maximumSignificantDigits: 3 });
const scientific = styled({ notation: "scientific", maximumSignificantDigits: 4 });
const plainTick = styled({ notation: "compact", maximumSignificantDigits: 6 });
// A loss near zero, or an untrained model's perplexity, would otherwise be a long row of zeros.
const isExtreme = (value) => value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e15);
export const tick = (value) => (isExtreme(value) ? scientific(value).toLowerCase() : plainTick(value));
export const figure = styled({
  maximumSignificantDigits: 3,
  maximumFractionDigits: 0,
  roundingPriority: "morePrecision",
});
export const loss = known((value) =>
  isExtreme(value) || Math.abs(value) >= 1e4 ? value.toExponential(2) : value.toPrecision(4),
);
export const words = (name) => name.replaceAll("_", " ");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const percent = known((share) => {
  if (share > 0 && share < 0.0001) return "<0.01%";
  return `${Number((100 * share).toFixed(share < 0.01 ? 2 : 1))}%`;
});

export const bytes = known((value) => {
  const power = Math.min(5, Math.floor(Math.log10(Math.max(1, value)) / 3));
  return `${figure(value / 1000 ** power)} ${["B", "kB", "MB", "GB", "TB", "PB"][power]}`;
});

/** In its two largest units, such as "3 h 20 min". */
export const duration = known((value) => {
  const whole = Math.max(0, Math.round(value));
  const parts = [
    [whole / 86400, "d"],
    [(whole / 3600) % 24, "h"],
    [(whole / 60) % 60, "min"],
    [whole % 60, "s"],
  ];
  const first = parts.findIndex(([amount]) => amount >= 1);
  const shown = parts.slice(first, first + 2).filter(([amount]) => amount >= 1);
  return shown.map(([amount, unit]) => `${Math.floor(amount)} ${unit}`).join(" ") || "0 s";
});

export const seconds = known((value) => {
  if (value >= 120) return duration(value);
  return value > 0 && value < 1 ? `${figure(1000 * value)} ms` : `${figure(value)} s`;
});

/** Both times are by the coordinator's clock, which the reader's may not agree with. */
export function ago(time, now) {
  if (time == null) return DASH;
  return now - time < 10
    ? "just now"
    : `${duration(now - time)
        .split(" ", 2)
        .join(" ")} ago`;
}

export function clock(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], {
    hour: "numeric",
    minute: "2-digit",
    ...(isToday ? {} : { month: "short", day: "numeric" }),
  });
}
