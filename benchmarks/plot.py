"""python -m benchmarks.plot: draws the figure in docs/performance.md from the curves that `home_links` left."""

import json
from pathlib import Path

import matplotlib as mpl
from matplotlib.figure import Figure

from benchmarks.strategy_rows import CURVES, GOAL

FIGURE = Path(__file__).parents[1] / "docs" / "strategies.svg"

Curves = dict[str, list[dict[str, float]]]


def plot(curves: Curves, path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        style = "--" if name.startswith("hivemind") else "-"
        axes.plot([each["seconds"] for each in points], [each["loss"] for each in points], style, label=name)
    axes.axhline(GOAL, color="black", linewidth=0.5)
    axes.set(title="5M parameters, 4 peers on home links", xlabel="Seconds", ylabel="Held-out loss", ylim=(None, 3.5))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    # So that the same curves give the same file.
    with mpl.rc_context({"svg.hashsalt": "hivetrain", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    plot(json.loads(CURVES.read_text()), FIGURE)
