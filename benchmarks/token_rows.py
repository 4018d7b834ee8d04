"""The row on loss at equal tokens, simulated in one process, on a corpus that no recipe was tuned on."""

import gzip
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.rows import Bench, Line
from benchmarks.simulation import Experiment, simulate
from benchmarks.trial import Report, TrialPeer

# Where Debian's dict-gcide puts it. The recipes were tuned with seed 0, on the sources of python3.11-doc.
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
_CORPUS_BYTES = 12_000_000
_SEEDS = (1, 2)

_ADAMW = {"optimizer": "adamw", "rate": 2e-3}
_MUON = {"optimizer": "muon", "rate": 1e-2, "recipe": {"momentum": 0.8}}


def _four_peers(local_steps: int, rate: float, **run: Any) -> dict[str, Any]:
    return {"optimizer": "muon", "rate": rate, "peers": 4, "local_steps": local_steps, "run": run}


_RUNS = {
    "diloco, ternary, 25 local steps": _four_peers(25, 6e-3, strategy="diloco", compression="ternary"),
    "diloco, ternary, 60 local steps": _four_peers(60, 6e-3, strategy="diloco", compression="ternary"),
    "diloco, int4, 15 local steps": _four_peers(15, 6e-3, strategy="diloco", compression="int4"),
    "sparse, 10 local steps": _four_peers(10, 5e-3, strategy="sparse"),
    "gradients, all a step late": _MUON | {"late_steps": 1},
}


def simulated(trial: TrialPeer, experiment: dict[str, Any]) -> Report:
    return dict(simulate(Experiment(seed=_SEEDS[trial.rank], **experiment)))


def equal_tokens(bench: Bench) -> Iterator[Line]:
    if not GCIDE.exists():
        yield "equal_tokens", "skipped: install Debian's dict-gcide", "", ""
        return
    with tempfile.TemporaryDirectory() as folder, gzip.open(GCIDE) as packed:
        (corpus := Path(folder, "gcide.txt")).write_text(packed.read(_CORPUS_BYTES).decode("ascii", errors="ignore"))

        def measure(experiment: dict[str, Any]) -> tuple[float, str]:
            reports = bench.trial("token_rows:simulated", len(_SEEDS), experiment=experiment | {"data": str(corpus)})
            losses, fewer = [report["loss"] for report in reports], mean(report["fewer_bytes"] for report in reports)
            return mean(losses), " and ".join(f"{loss:.3f}" for loss in losses) + f", {fewer:.0f}x fewer bytes" * (
                fewer > 0
            )

        (adamw, adamw_text), (muon, muon_text) = measure(_ADAMW), measure(_MUON)
        yield "Held-out loss of one machine", "", f"AdamW {adamw_text}; Muon {muon_text}", ""
        for name, experiment in _RUNS.items():
            loss, text = measure(experiment)
            yield (
                f"Muon, {name}",
                text,
                "one machine",
                f"{loss / adamw - 1:+.1%} of AdamW, {loss / muon - 1:+.1%} of Muon",
            )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {"equal_tokens": equal_tokens}
