"""The shared side of `diloco`, `sparse` and `slices`: an outer step on the mean of the peers' local progress."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head, OuterStep, Update
from hivetrain.strategies.base import Learner, Strategy
from hivetrain.strategies.layout import Layout, Piece, codec_for
from hivetrain.strategies.local import MAX_WEIGHT_NORM, LocalWork
from hivetrain.strategies.sparse import SparseWork


class LocalSteps(Strategy):
    work: LocalWork | None
    largest_norm = MAX_WEIGHT_NORM

    def __init__(self, settings: RunSettings, learner: Learner, trains: bool) -> None:
        self._learner = learner
        self._codec, self._dense_codec = codec_for(settings), codec_for(settings.in_dense_rounds)
        self._layout = Layout(settings, [tuple(master.shape) for master in learner.masters])
        self._shares_local_weights = trains and settings.strategy == "slices"
        self._takes_turns = settings.takes_turns
        # A seal may begin, in the background, while an earlier round is being applied.
        self._lock = threading.Lock()
        kind = SparseWork if settings.strategy == "sparse" else LocalWork
        self.work = kind(settings, learner, self._layout, self._lock) if trains else None
        self.shared = [_copy(master) for master in learner.masters] if trains else learner.masters

    def make_room(self, parts: Sequence[range]) -> list[torch.Tensor]:
        return [torch.empty(parts[-1].stop, dtype=torch.float32, device=self.shared[0].device)]

    @torch.no_grad()
    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        commit, (mean,) = update.entry.commit, room
        if commit.outer is None:
            raise ProtocolError(f"the leader's commit {commit.step} has no outer step")
        codec = self._dense_codec if commit.dense else self._codec
        for part, payload in zip(parts, update.payloads, strict=True):
            codec.decode(payload, mean[part.start : part.stop])
        with self._lock:
            if self.work is not None:
                self.work.settle(commit, mean)
            for piece in self._layout.pieces(Head(step=commit.step - 1, hash=commit.parent), commit.dense):
                shared = self._step(piece, mean[piece.span], commit.outer)
                if self.work is not None:
                    self.work.rebase(piece, shared, commit)
            if final and self.work is not None:
                torch._foreach_copy_(self._learner.masters, self.shared)
                self.work.restart(self.shared)
            self._learner.refresh_model()

    def _step(self, piece: Piece, mean: torch.Tensor, outer: OuterStep) -> torch.Tensor:
        """Nesterov's: m = momentum * m + mean, then weights -= learning_rate * (mean + momentum * m)."""
        weights, state = self.shared[piece.parameter], self._learner.outer_state
        direction = mean.to(weights.device)
        if outer.momentum:
            if "momentum" not in state:
                state["momentum"] = [tensor.new_zeros(tensor.shape) for tensor in self.shared]
            buffer = state["momentum"][piece.parameter]
            velocity = piece.read(buffer) * outer.momentum + direction
            piece.write(buffer, velocity)
            direction = velocity.mul_(outer.momentum).add_(direction)
        stepped = piece.read(weights) - direction * outer.learning_rate
        piece.write(weights, stepped)
        return stepped

    @torch.no_grad()
    def load(self, shared: Sequence[torch.Tensor] | None, local: Sequence[torch.Tensor] | None) -> None:
        masters = self._learner.masters
        with self._lock:
            for own, given in zip(self.shared, shared or masters, strict=True):
                own.copy_(given)
            if local and self._shares_local_weights:
                for own, given in zip(masters, local, strict=True):
                    own.copy_(given)
            if self.work is not None:
                self.work.restart(self.shared)

    @torch.no_grad()
    def unsent_progress(self) -> dict[str, Any]:
        """What this trainer has learnt and the run has yet to take: an error buffer, or the weights between turns."""
        if isinstance(self.work, SparseWork):
            with self._lock:
                return {"error": self.work.error.clone()}
        masters = [master.detach() for master in self._learner.masters]
        return {"local": masters, "shared": self.shared} if self._takes_turns else {}

    @torch.no_grad()
    def restore_progress(self, unsent: dict[str, Any], age: int, has_sent: bool) -> list[str]:
        """Take up an `unsent_progress` from `age` steps ago, and name what was of use."""
        masters, kept = self._learner.masters, []
        with self._lock:
            if isinstance(self.work, SparseWork) and not has_sent:
                self.work.restore_error(unsent["error"], age, self.shared)
                kept = ["error buffer"]
            # Local weights that came with the run's state are a live trainer's, and so are newer.
            elif self._takes_turns and all(map(torch.equal, masters, self.shared)):
                for master, now, local, then in zip(
                    masters, self.shared, unsent["local"], unsent["shared"], strict=True
                ):
                    # A value that has had its turn since then is newer in the shared weights.
                    master.copy_(torch.where(now == then.to(now), local.to(now), now))
                kept = ["local weights"]
            self._learner.refresh_model()
        return kept

    def local_weights(self) -> list[torch.Tensor] | None:
        """Most of `slices`' shared weights are many rounds old, and a joiner with those would pull the others back."""
        return [master.detach() for master in self._learner.masters] if self._shares_local_weights else None


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
