"""The base of the strategies with local steps: an outer step on the mean of the peers' local progress."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from hivetrain.config.registry import OUTER_OPTIMIZERS, traits_of
from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.commit import Head, OuterStep, Update
from hivetrain.strategies.base import Gradients, Learner, Passes, Strategy
from hivetrain.strategies.layout import Layout, Piece, codec_for
from hivetrain.strategies.local import MAX_WEIGHT_NORM, LocalWork
from hivetrain.strategies.outer_optimizer import Nesterov, OuterOptimizer


class LocalSteps(Strategy):
    """As it stands, this is the `diloco` strategy. Subclass it to make another; docs/extending.md says how."""

    traits = traits_of("diloco")
    passes = Passes(add=1.5, seal=3, apply=4)
    # Holds a trainer's progress between rounds, and encodes it.
    work_class: ClassVar[type[LocalWork]] = LocalWork

    work: LocalWork | None
    largest_norm = MAX_WEIGHT_NORM

    def __init__(self, settings: RunSettings, learner: Learner, trains: bool) -> None:
        self._learner = learner
        self._codec, self._dense_codec = codec_for(settings), codec_for(settings.in_dense_rounds)
        self._layout = Layout(settings, [tuple(master.shape) for master in learner.masters])
        self._outer_optimizer = _outer_optimizer(settings)
        self._shares_local_weights = trains and settings.traits.has_stale_shared_weights
        self._takes_turns = settings.takes_turns
        # A seal may begin, in the background, while an earlier round is being applied.
        self._lock = threading.Lock()
        self.work = self.work_class(settings, learner, self._layout, self._lock, self.local_step) if trains else None
        self.shared = [_copy(master) for master in learner.masters] if trains else learner.masters

    @classmethod
    def weight_copies(cls, settings: RunSettings) -> int:
        # The first three are the shared weights, the anchor and a round's progress.
        _, momentum = settings.outer_step(settings.expected_steps)
        accumulates = settings.local_batch_size is not None
        return 3 + accumulates + _outer_optimizer(settings).state_copies(momentum)

    @property
    def local(self) -> list[torch.Tensor]:
        """This peer's own trained weights in fp32, in the same order as `shared`."""
        return self._learner.masters

    def local_step(self, gradients: Gradients) -> None:
        """Step this peer's own optimizer on clipped gradients. A parameter that had no gradient has None."""
        self._learner.descend(gradients)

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
        # A flush applies the plain mean. Its commit says so with a rate of 1 and no momentum.
        optimizer = Nesterov() if commit.flush else self._outer_optimizer
        with self._lock:
            if self.work is not None:
                self.work.settle(commit, mean)
            for piece in self._layout.pieces(Head(step=commit.step - 1, hash=commit.parent), commit.dense):
                shared = self._outer_step(optimizer, piece, mean[piece.span], commit.outer)
                if self.work is not None:
                    self.work.rebase(piece, shared, commit)
            if final and self.work is not None:
                torch._foreach_copy_(self._learner.masters, self.shared)
                self.work.restart(self.shared)
            self._learner.refresh_model()

    def _outer_step(
        self, optimizer: OuterOptimizer, piece: Piece, mean: torch.Tensor, outer: OuterStep
    ) -> torch.Tensor:
        """Step one piece of the shared weights and of the outer state, and return the piece's new weights."""
        weights = self.shared[piece.parameter]
        state = _LazyState(lambda name: piece.read(self._outer_state(name)[piece.parameter]))
        stepped = optimizer.step(
            piece.read(weights), mean.to(weights.device), state, outer.learning_rate, outer.momentum
        )
        for name, values in state.items():
            piece.write(self._outer_state(name)[piece.parameter], values)
        piece.write(weights, stepped)
        return stepped

    def _outer_state(self, name: str) -> list[torch.Tensor]:
        """One kind of the outer optimizer's state, with a tensor for each parameter. It starts as zeros."""
        if name not in self._learner.outer_state:
            self._learner.outer_state[name] = [tensor.new_zeros(tensor.shape) for tensor in self.shared]
        return self._learner.outer_state[name]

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
        """What this trainer has learnt and the run has yet to take, to be saved across a restart."""
        masters = [master.detach() for master in self._learner.masters]
        return {"local": masters, "shared": self.shared} if self._takes_turns else {}

    @torch.no_grad()
    def restore_progress(self, unsent: dict[str, Any], age: int, has_sent: bool) -> list[str]:
        """Take up an `unsent_progress` from `age` steps ago, and return the names of the parts that were used.

        `has_sent` tells whether the run has taken work from this peer since then.
        """
        masters, kept = self._learner.masters, []
        with self._lock:
            # Local weights that came with the run's state are a live trainer's, and so are newer.
            if self._takes_turns and all(map(torch.equal, masters, self.shared)):
                for master, now, local, then in zip(
                    masters, self.shared, unsent["local"], unsent["shared"], strict=True
                ):
                    # A value that has had its turn since then is newer in the shared weights.
                    master.copy_(torch.where(now == then.to(now), local.to(now), now))
                kept = ["local weights"]
            self._learner.refresh_model()
        return kept

    def local_weights(self) -> list[torch.Tensor] | None:
        """A joiner that started from stale shared weights would pull the other peers back."""
        return [master.detach() for master in self._learner.masters] if self._shares_local_weights else None


class _LazyState(dict[str, torch.Tensor]):
    """The outer optimizer's state for one piece. Each entry is read when it is first asked for."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        self._read = read

    def __missing__(self, name: str) -> torch.Tensor:
        return self.setdefault(name, self._read(name))


def _outer_optimizer(settings: RunSettings) -> OuterOptimizer:
    if "outer_optimizer" not in settings.traits.reads:
        return Nesterov()
    return OUTER_OPTIMIZERS.load(settings.outer_optimizer)()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)
