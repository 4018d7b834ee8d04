"""The row on a sharded peer: the memory of each of its ranks, in a run of the real commands."""

import json
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.rows import Bench, Line
from benchmarks.task_rows import LOOPBACK, config_flag, peak_bytes, start_python
from tests.support.ranks import rank_environments

_RANKS = 4
_WIDE = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 16, "num_attention_heads": 16}
_NARROW = _WIDE | {"hidden_size": 32, "intermediate_size": 32}
_VALUES = 16 * (4 * 1024 + 3 * 2816) * 1024
_RUN = ["--max_steps=4", "--warmup_steps=0", "--batch_size_per_step=1", "--target_batch_size=8", "--eval_samples=1"]


def _peaks(bench: Bench, strategy: str, sizes: dict[str, int]) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        model = json.dumps({"model_type": "llama", **sizes})
        flags = [config_flag("tiny"), f"--data={bench.data}", f"--model={model}", f"--strategy={strategy}", *_RUN]
        local = [LOOPBACK, "--port_mapping=false"]
        run = start_python("-m", "hivetrain", "coordinator", *flags, *local, f"--output_dir={Path(folder, 'run')}")
        assert run.stdout is not None
        joining = re.findall(r"--initial_peers \S+", run.stdout.readline())[0].split()
        words = ["-m", "hivetrain", "trainer", *joining, *local, "--output_dir", folder, "--parallelism=fsdp"]
        environments = rank_environments(_RANKS)
        ranks = [start_python(*words, "--device=cpu", OMP_NUM_THREADS="1", **each) for each in environments]
        return [*map(peak_bytes, [*ranks, run])][:_RANKS]


def sharded_memory(bench: Bench) -> Iterator[Line]:
    for strategy in ("gradients", "sparse"):
        small, large = (_peaks(bench, strategy, sizes) for sizes in (_NARROW, _WIDE))
        first, *others = ((peak - base) / _VALUES for base, peak in zip(small, large, strict=True))
        yield (
            f"{strategy}, {_VALUES / 1e6:.0f}M parameters on {_RANKS} ranks: peak bytes a parameter",
            f"{first:.1f} on rank 0",
            f"{min(others):.1f} to {max(others):.1f} on the others",
            f"{first / min(others):.2f}x",
        )


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {"sharded_memory": sharded_memory}
