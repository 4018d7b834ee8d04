"""One peer of a run of experts: it answers calls in the background, and steps when it is told to."""

import asyncio
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import torch
from transformers.utils.logging import disable_progress_bar

from hivetrain.config.expert import ExpertArguments
from hivetrain.config.output import OutputSettings
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.publisher import Publisher
from hivetrain.data.order import draw
from hivetrain.devices import pick_device
from hivetrain.errors import ProtocolError, SyncError
from hivetrain.experts.bootstrap import found, join, require_own_folder
from hivetrain.experts.checkpointer import ExpertCheckpointer
from hivetrain.experts.client import ExpertClient
from hivetrain.experts.directory import ExpertDirectory
from hivetrain.experts.learner import Learner, Losses
from hivetrain.experts.rankings import Announcement
from hivetrain.experts.split_model import open_task, spec_for, split_batch
from hivetrain.loggers import Loggers, Source
from hivetrain.swarm import Peer
from hivetrain.transport.libp2p.expert_rpc import Direction, ExpertService

_ADDRESSES_ANNOUNCED = 8


@contextmanager
def open_expert(arguments: ExpertArguments) -> Iterator["Expert"]:
    with ExitStack() as stack:
        yield Expert(arguments, stack)


class Expert:
    """All work on the model goes through the peer's `state` thread in turn, and none of it waits for the network.

    So callers get the newest weights, and two experts that call each other never wait for each other.
    """

    def __init__(self, arguments: ExpertArguments, stack: ExitStack) -> None:
        self._arguments, device = arguments, pick_device(arguments.device, "--device")
        folder = stack.enter_context(RunFolder(arguments.output_dir, arguments.run_id))
        require_own_folder(folder, arguments)
        publisher = Publisher(OutputSettings(keep_checkpoints=arguments.keep_checkpoints), folder.checkpoints_dir)
        self.peer = peer = stack.enter_context(Peer(folder.at_same_address(arguments.peer_settings())))
        joined = join(peer, arguments, folder) if arguments.initial_peers else None
        if arguments.serve_only:
            peer.require_reach("an expert that only serves")
        saved = publisher.store.newest()
        task = open_task(arguments, folder.files_dir, saved.folder if saved else None, joined)
        stack.callback(task.files.cache.close)
        self.spec = spec = joined or spec_for(task, arguments)
        spec.require_same_inputs(spec_for(task, arguments))
        own_samples = arguments.batch_size_per_step * (1 + bool(arguments.labelled_samples))
        spec.require_room_for(0 if arguments.serve_only else own_samples)
        disable_progress_bar()
        self.learner = Learner(task, arguments, spec, device, seed=draw(peer.peer_id) >> 1)
        loggers = stack.enter_context(Loggers(arguments, Source(arguments.run_id, peer.peer_id, folder.path, "expert")))
        self.checkpointer = ExpertCheckpointer(self.learner, arguments, folder, publisher, loggers)
        if joined is None:
            found(peer, arguments, folder, spec)
        folder.remember(peer.listen_maddrs)
        self._position = self.learner.step * arguments.batch_size_per_step
        self._error: SyncError | None = None
        self._is_leaving = False
        self.caller = ExpertClient(peer, spec, arguments.call_timeout, is_causal=arguments.task == "causal_lm")
        service = ExpertService(peer.libp2p, self.learner.trunk, spec.example(), self._compute, peer.access.admits)
        peer.runtime.run(service.start(spec.most_bytes))
        self.directory = stack.enter_context(closing(ExpertDirectory(peer, self._announcement)))

    def _announcement(self) -> Announcement:
        assert self.peer.run is not None
        return Announcement(
            genesis=self.peer.run.manifest.genesis,
            name=self._arguments.name or "",
            model=self.learner.task.job.model.get("model_type", "feed-forward")[:64],
            addresses=self.peer.node.contact.addresses[:_ADDRESSES_ANNOUNCED],
            is_causal=self._arguments.task == "causal_lm",
            applies_gradients=self._arguments.applies_gradients,
            step=self.learner.step,
            ranking=self.checkpointer.ranking,
        )

    @property
    def finished(self) -> bool:
        arguments = self._arguments
        takes_steps = arguments.applies_gradients or not arguments.serve_only
        return takes_steps and arguments.max_steps is not None and self.learner.step >= arguments.max_steps

    def check(self) -> None:
        """Raises what has gone wrong in the background."""
        self.directory.check()
        if self._error is not None:
            raise self._error

    async def _compute(self, direction: Direction, tensors: Sequence[torch.Tensor], compute: Callable[[], Any]) -> Any:
        def answer() -> Any:
            if self._is_leaving or self.finished:
                raise ProtocolError("this expert is leaving")
            result, losses = self.learner.answer(direction, tensors, compute)
            if losses is not None:
                self.checkpointer.record(losses)
            return result

        try:
            result = await asyncio.wrap_future(self.peer.runtime.state.submit(self.checkpointer.guard, answer))
        except SyncError as error:
            self._error, result = error, None
        if result is None:
            raise ProtocolError("this expert has gone back to a checkpoint")
        return result

    def step(self) -> Losses | None:
        """Take one training step. Returns None if it diverged and went back to a checkpoint. The next try has new
        batches.
        """
        arguments, learner, in_turn = self._arguments, self.learner, self.peer.runtime.change_state
        lesson = split_batch(learner.task, self.peer.peer_id, self._position, arguments.labelled_samples)
        self._position += arguments.batch_size_per_step
        usable = self.caller.usable(announced := self.directory.others)
        chosen = in_turn(lambda: learner.router.choose(lesson.inputs, usable, arguments.top_k))
        answers = self.caller.forward([usable[peer] for peer in chosen], lesson.inputs)

        def learn() -> Losses:
            self.checkpointer.record(losses := learner.learn(lesson, answers))
            return losses

        if (losses := in_turn(functools.partial(self.checkpointer.guard, learn))) is not None:
            wanted = {peer: each.grad for peer, each in answers.items() if announced[peer].applies_gradients}
            self.caller.backward([(usable[p], grad) for p, grad in wanted.items() if grad is not None], lesson.inputs)
        return losses

    def save_and_stop_serving(self) -> None:
        self._is_leaving = True
        self.peer.runtime.change_state(functools.partial(self.checkpointer.guard, self.checkpointer.save))
