"""python -m benchmarks.plot: draws the figure in docs/performance.md from the curves that the strategies' rows left."""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.strategy_rows import CURVES, GOAL, SEQUENCE_LENGTH

FIGURE = Path(__file__).parents[1] / "docs" / "strategies.svg"

_COLOURS = {"gradients": "#0072b2", "diloco": "#009e73", "sparse": "#d55e00", "slices": "#cc79a7"}
_OTHERS_DASHES = ("--", ":", "-.")

Curves = dict[str, list[dict[str, float]]]


def _draw(axes: Axes, curves: Curves, key: str, scale: float, title: str, label: str) -> None:
    dashes = iter(_OTHERS_DASHES)
    for name, points in curves.items():
        if key in points[0]:
            across, losses = [point[key] * scale for point in points], [point["loss"] for point in points]
            style = "-" if name in _COLOURS else next(dashes)
            axes.plot(across, losses, style, color=_COLOURS.get(name, "#555555"), label=name)
    axes.set(title=title, xlabel=label)
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=8)


def plot(curves: dict[str, Curves], path: Path) -> None:
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    tokens, wire, time = figure.subplots(1, 3)
    reference = "0.5M parameters, 4 peers"
    _draw(tokens, curves["lockstep"], "samples", SEQUENCE_LENGTH / 1e6, reference, "Millions of tokens")
    _draw(wire, curves["lockstep"], "bytes", 1e-6, reference, "MB on the wire, all peers")
    _draw(time, curves["race"], "seconds", 1, "5M parameters, 4 peers on home links", "Seconds")
    tokens.set(ylabel="Held-out loss", ylim=(1.6, 2.6))
    wire.set(xscale="log", ylim=(1.6, 2.6))
    time.axhline(GOAL, color="black", linewidth=0.5)
    # So that the same curves give the same file.
    with mpl.rc_context({"svg.hashsalt": "hivetrain", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    plot(json.loads(CURVES.read_text()), FIGURE)
