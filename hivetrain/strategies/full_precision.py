"""Keeps TF32 and bf16 out of the matrix products of a step that every replica must take alike, as under Muon."""

import contextlib
import threading
from collections.abc import Iterator

import torch

_BACKENDS = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]


class _FullPrecision:
    """torch has only one setting for the whole process, so it is put back when the last thread leaves the block."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._restoring = contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users and any(each.fp32_precision in ("tf32", "bf16") for each in _BACKENDS):
                self._restoring.enter_context(_highest_precision())
            self._users += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._restoring.close()


@contextlib.contextmanager
def _highest_precision() -> Iterator[None]:
    overall, by_backend = "highest", [each.fp32_precision for each in _BACKENDS]
    # torch refuses to give the overall setting once a program has set the backends' own.
    with contextlib.suppress(RuntimeError):
        overall = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(_BACKENDS, by_backend, strict=True):
            backend.fp32_precision = precision


FULL_PRECISION = _FullPrecision()
