"""The base of the strategies with local steps: an outer step on the mean of the peers' local progress."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch

from hivetrain.compression import CPU
from hivetrain.config.registry import OUTER_OPTIMIZERS, traits_of
from hivetrain.config.run import RunSettings
from hivetrain.errors import ConfigError, ProtocolError
from hivetrain.protocol.commit import OuterStep, Update
from hivetrain.strategies.base import Gradients, Learner, Passes, Strategy
from hivetrain.strategies.layout import codec_for
from hivetrain.strategies.local import MAX_WEIGHT_NORM, LocalWork
from hivetrain.strategies.outer_optimizer import Nesterov, OuterOptimizer
from hivetrain.strategies.pieces import Piece, blocks_of, regroup
from hivetrain.strategies.placement import are_equal, bytes_on_card, copy_all, keeps_copies_on_host


class LocalSteps(Strategy):
    """As it stands, this is the `diloco` strategy. Subclass it to make another; docs/extending.md says how."""

    traits = traits_of("diloco")
    passes = Passes(add=1.8, seal=3.5, apply=4.5)
    # Holds a trainer's progress between rounds, and encodes it.
    work_class: ClassVar[type[LocalWork]] = LocalWork

    work: LocalWork | None
    largest_norm = MAX_WEIGHT_NORM

    def __init__(self, settings: RunSettings, learner: Learner, trains: bool) -> None:
        self._learner = learner
        self._codec, self._dense_codec = codec_for(settings), codec_for(settings.in_dense_rounds)
        self._layout = learner.shards.layout(settings, learner.shapes)
        self._outer_optimizer = _outer_optimizer(settings)
        self._shares_local_weights = trains and settings.traits.has_stale_shared_weights
        self._takes_turns = settings.takes_turns
        # A seal may begin, in the background, while an earlier round is being applied.
        self._lock = threading.Lock()
        self.shared, self.work = learner.masters, None
        if trains:
            copies, moments = self.weight_copies(settings), bytes_on_card(learner.optimizer)
            device = CPU if keeps_copies_on_host(learner.masters, copies, moments) else None
            self.shared = [
                master.detach().to(device or master.device, copy=True, memory_format=torch.contiguous_format)
                for master in learner.masters
            ]
            self.work = self.work_class(settings, learner, self._layout, self.shared, self._lock, self.local_step)

    @classmethod
    def weight_copies(cls, settings: RunSettings) -> int:
        # The first two are the shared weights and the anchor. Muon is assumed, since it has momentum in the most runs.
        _, momentum = settings.outer_step(settings.expected_steps, "Muon")
        accumulates = settings.local_batch_size is not None
        return 2 + accumulates + _outer_optimizer(settings).state_copies(momentum)

    @property
    def local(self) -> list[torch.Tensor]:
        """This peer's own trained weights in fp32, in the same order as `shared`."""
        return self._learner.masters

    def local_step(self, gradients: Gradients) -> None:
        """Step this peer's own optimizer on clipped gradients. A parameter that had no gradient has None."""
        self._learner.descend(gradients)

    @torch.no_grad()
    def apply(self, update: Update, parts: Sequence[range], room: list[torch.Tensor], final: bool) -> None:
        commit = update.entry.commit
        if commit.outer is None:
            raise ProtocolError(f"the leader's commit {commit.step} has no outer step")
        # A flush only scales the mean, whatever the run's outer optimizer. Its commit has no momentum.
        optimizer = Nesterov() if commit.flush else self._outer_optimizer
        blocks = blocks_of(self._layout.pieces(commit.parent_head, commit.dense), self.local)
        with self._lock:
            if self.work is not None:
                self.work.settle(commit)
            means = regroup(self._decode(update, parts), map(len, blocks), self.shared[0].device)
            for block, mean in zip(blocks, means, strict=True):
                with block.editing(self.shared[block.parameter]) as shared:
                    self._outer_step(optimizer, block, shared, block.from_round_order(mean), commit.outer)
                    if self.work is not None:
                        self.work.rebase(block, shared, commit)
            if final and self.work is not None:
                copy_all(self._learner.masters, self.shared)
                self.work.restart(self.shared)
            self._learner.refresh_model()

    def _decode(self, update: Update, parts: Sequence[range]) -> Iterator[torch.Tensor]:
        commit = update.entry.commit
        codec = self._dense_codec if commit.dense else self._codec
        coder = self._layout.coder(codec, parts, commit.parent_head, commit.dense)
        for batch, mean in coder.decode_all(update.payloads, self.local[0].device):
            if self.work is not None:
                self.work.settle_parts(coder, batch, mean)
            yield mean

    def _outer_step(
        self, optimizer: OuterOptimizer, block: Piece, shared: torch.Tensor, mean: torch.Tensor, outer: OuterStep
    ) -> None:
        """Step one block of the `shared` weights and of the outer state, in place."""
        with contextlib.ExitStack() as stack:
            state = _LazyState(
                lambda name: stack.enter_context(block.editing(self._outer_state(name)[block.parameter]))
            )
            step: Callable[..., object] = optimizer.step
            result = step(shared, mean.to(shared.device), state, outer.learning_rate, outer.momentum)
        # New weights that were only returned would be lost on every replica alike, so no fingerprint would show it.
        if result is not None and result is not shared:
            raise ConfigError(f"{type(optimizer).__name__}.step returned a value; change `weights` in place instead")

    def _outer_state(self, name: str) -> list[torch.Tensor]:
        """One kind of the outer optimizer's state, with a tensor for each parameter. It starts as zeros."""
        if name not in self._learner.outer_state:
            self._learner.outer_state[name] = [tensor.new_zeros(tensor.shape) for tensor in self.shared]
        return self._learner.outer_state[name]

    @torch.no_grad()
    def load(self, shared: Sequence[torch.Tensor] | None, local: Sequence[torch.Tensor] | None) -> None:
        masters = self._learner.masters
        with self._lock:
            copy_all(self.shared, shared or masters)
            if local and self._shares_local_weights:
                copy_all(masters, local)
            for tensors in self._learner.outer_state.values():
                tensors[:] = (tensor.to(own.device) for tensor, own in zip(tensors, self.shared, strict=True))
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
            if self._takes_turns and are_equal(self.shared, masters):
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


class _LazyState(Mapping[str, torch.Tensor]):
    """The outer optimizer's state for one block. Each entry is read when it is first asked for."""

    def __init__(self, read: Callable[[str], torch.Tensor]) -> None:
        self._read = read
        self._entries: dict[str, torch.Tensor] = {}

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self._entries:
            self._entries[name] = self._read(name)
        return self._entries[name]

    def __setitem__(self, name: str, values: torch.Tensor) -> None:
        # Python ends `state[name] += ...` with an assignment.
        self[name].copy_(values)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


def _outer_optimizer(settings: RunSettings) -> OuterOptimizer:
    if "outer_optimizer" not in settings.traits.reads:
        return Nesterov()
    return OUTER_OPTIMIZERS.load(settings.outer_optimizer)()
