"""What is reported about one step."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from hivetrain.protocol.commit import Commit
from hivetrain.protocol.leader.trust_policy import capped_peers
from hivetrain.protocol.manifest import Manifest


@dataclass(frozen=True)
class StepMetrics:
    """One line of `metrics.jsonl`. None means unknown; no value is NaN or infinite."""

    step: int
    loss: float | None
    samples: int
    alive_peers: int
    bytes_sent: int | None
    learning_rate: float | None
    samples_per_second: float | None
    # The tokens in the whole run so far, without padding.
    tokens: int | None = None
    epoch: float | None = None
    # Unix time, by the leader's clock.
    time: int | None = None
    # Where the time since the last step went.
    idle_seconds: float | None = None
    computing_seconds: float | None = None
    encoding_seconds: float | None = None
    exchanging_seconds: float | None = None
    # The size of the encoded update, and how many more bytes the round would have moved with all values in fp32.
    update_bytes: int | None = None
    bytes_saved: int | None = None
    # The number of peers whose values were scaled down, and of those whose weight was capped.
    clipped_peers: int | None = None
    capped_peers: int | None = None

    @classmethod
    def of(cls, commit: Commit, manifest: Manifest, samples_per_second: float | None = None) -> Self:
        progress = commit.outcome.progress(manifest.settings)
        times = commit.times._asdict() if commit.times else {}
        update_bytes = sum(part.size or 0 for part in commit.parts)
        # As in any all-reduce, each contributor sends a copy and each peer gets one, except for what it reduces itself.
        copies = max(0, len(commit.shares) + commit.alive_peers + manifest.durable - 2)
        return cls(
            step=commit.step,
            loss=finite(commit.loss),
            samples=commit.samples,
            alive_peers=commit.alive_peers,
            bytes_sent=commit.bytes_sent,
            learning_rate=finite(commit.learning_rate),
            samples_per_second=samples_per_second,
            tokens=progress.tokens if manifest.settings.tokens_per_sample else None,
            epoch=manifest.settings.epoch_at(progress.samples) if commit.data or not manifest.dataset else None,
            time=commit.time or None,
            update_bytes=update_bytes,
            bytes_saved=copies * max(0, 4 * manifest.blueprint.trained_values - update_bytes),
            clipped_peers=len(commit.clipped_parts),
            capped_peers=len(capped_peers(commit, manifest.settings)),
            **{f"{phase}_seconds": milliseconds / 1000 for phase, milliseconds in times.items()},
        )

    def describe(self) -> str:
        parts = [f"step {self.step}"]
        if self.epoch is not None:
            parts.append(f"epoch {self.epoch:.2f}")
        if self.loss is not None:
            parts.append(f"loss {self.loss:.4f}")
        parts += [f"{self.samples} samples", f"{self.alive_peers} {'peer' if self.alive_peers == 1 else 'peers'}"]
        if self.samples_per_second is not None:
            parts.append(f"{self.samples_per_second:.1f} samples/s")
        if self.bytes_sent is not None:
            parts.append(f"{self.bytes_sent / 1e6:.2f} MB sent")
        limited = {"clipped": self.clipped_peers, "capped": self.capped_peers}
        parts += [f"{count} {how}" for how, count in limited.items() if count]
        return ", ".join(parts)


def finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None


def total_speed(speeds: Iterable[float]) -> float | None:
    """Sum the speeds that peers claim, ignoring any that are negative or not finite."""
    believable = [speed for speed in speeds if math.isfinite(speed) and speed >= 0]
    return finite(sum(believable)) if believable else None
