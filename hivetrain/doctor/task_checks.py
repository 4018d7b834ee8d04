"""Whether the run's model fits this machine, and how fast its task goes here."""

import statistics
import time

import torch
from torch import nn

from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.run import RunSettings
from hivetrain.doctor.findings import Finding, number, size
from hivetrain.doctor.machine_checks import free_ram
from hivetrain.errors import ConfigError
from hivetrain.plan.forecast import CPU_VALUE_SECONDS, GPU_VALUE_SECONDS, Speed, trainer_memory
from hivetrain.protocol.manifest import Manifest
from hivetrain.tasks.base import LoadedTask
from hivetrain.trainer.batch_size import BatchSize, should_search
from hivetrain.trainer.device import Hardware
from hivetrain.trainer.engine import Engine
from hivetrain.trainer.prefetch import build_pieces


class Room:
    """A trainer's memory without activations, from the manifest alone, so a model that cannot fit is never built."""

    def __init__(self, manifest: Manifest, hardware: Hardware, arguments: DoctorArguments) -> None:
        blueprint, device = manifest.blueprint, hardware.device
        shapes = [spec.shape for spec in blueprint.parameters if spec.trained]
        frozen = 4 * sum(spec.size for spec in blueprint.parameters if not spec.trained)
        optimizer = blueprint.optimizer.rpartition(".")[2].lower()
        memory = trainer_memory(manifest.settings, shapes, frozen, optimizer)
        self._arguments, self._has_card = arguments, device.type == "cuda"
        # The bytes needed and free, for each kind of memory. Activations go into the first.
        self._places = {"RAM": (memory.total, free_ram())}
        if self._has_card:
            # The weights, their gradients and the sum of those stay on the card.
            free, whole = torch.cuda.mem_get_info(device)
            offloaded = frozen + 12 * blueprint.trained_values
            on_card = offloaded if arguments.offload_optimizer else memory.on_card(whole)
            in_ram = memory.total - on_card + 4 * blueprint.trained_values * arguments.offload_optimizer
            self._places = {str(device): (on_card, free), "RAM": (in_ram, free_ram())}
        self._frozen = frozen

    @property
    def fits(self) -> bool:
        return all(needed <= free for needed, free in self._places.values())

    @property
    def spare(self) -> int:
        needed, free = next(iter(self._places.values()))
        return free - needed

    def make_room_for(self, model: nn.Module) -> None:
        """Add the frozen weights that the manifest does not list, as for an adapter's base."""
        unlisted = sum(each.nbytes for each in model.parameters() if not each.requires_grad) - self._frozen
        place, (needed, free) = next(iter(self._places.items()))
        self._places[place] = needed + max(0, unlisted), free

    def check(self, activations: int | None) -> Finding:
        extras = (activations or 0, 0)
        text = "the run needs about " + " and ".join(
            f"{size(needed + extra)} of the {size(free)} free in {place}"
            for (place, (needed, free)), extra in zip(self._places.items(), extras, strict=False)
        )
        if not self.fits and self._arguments.parallelism != "ddp":
            is_stage_2 = self._arguments.parallelism == "deepspeed" and self._arguments.zero_stage == 2
            advice = f"divide {'all but the weights ' * is_stage_2}by the ranks that share the model"
            return Finding("warn", f"{text}; doctor judges one device, so {advice}")
        if not self.fits:
            can_offload = self._has_card and not self._arguments.offload_optimizer
            fix = "try --offload_optimizer, or" if can_offload else "free some memory, or use a larger machine or"
            return Finding("FAIL", f"{text}; {fix} several cards under torchrun with --parallelism fsdp")
        if activations is not None and activations > self.spare:
            return Finding("warn", f"{text}; lower --batch_size_per_step, or pass --gradient_checkpointing")
        return Finding("ok", text + ", before activations" * (activations is None))


class Trial:
    """Micro-batches of the run's task, computed as a trainer does. Their gradients go nowhere."""

    def __init__(self, task: LoadedTask, hardware: Hardware, arguments: DoctorArguments) -> None:
        self._task, self._hardware, self._arguments = task, hardware, arguments
        self.model = task.build_model(initial_weights=False)
        nn.Module.to(self.model, hardware.device)
        self._engine = Engine(task, self.model, hardware, arguments)
        self._size = BatchSize(arguments.batch_size_per_step or task.job.batch_size_per_step, hardware.device)

    def fit_into(self, spare: int) -> int:
        """Return the activation bytes of the usual micro-batch, and shrink the trial's until it fits in `spare`.

        It extrapolates from one and two samples, since a process that runs out of RAM is killed without warning.
        """
        one = self._activations(1)
        each = max(0, self._activations(2) - one) if self._size.samples > 1 and 2 * one <= spare else one
        usual = one + each * (self._size.samples - 1)
        while self._size.samples > 1 and one + each * (self._size.samples - 1) > spare:
            self._size.samples //= 2
        return usual

    def _activations(self, samples: int) -> int:
        saved: dict[int, int] = {}

        def note(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.layout is torch.strided:
                saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            if self._engine.backward(build_pieces(self._task, range(samples))) is None:
                raise ConfigError(
                    f"{self._hardware.device} ran out of memory on a micro-batch of {samples}; "
                    "try --gradient_checkpointing"
                )
        weights = {parameter.untyped_storage().data_ptr() for parameter in self.model.parameters()}
        return sum(count for address, count in saved.items() if address not in weights)

    def measure(self, run: RunSettings) -> Speed:
        arguments, batch, device = self._arguments, self._size, self._hardware.device
        if should_search(arguments.find_batch_size, arguments.batch_size_per_step, device):
            batch.search(self._engine, self._task, run, 1, arguments.offload_optimizer)
        durations: list[float] = []
        # The first micro-batch does not count, since it warms up and may compile.
        while sum(durations[1:]) < arguments.trial_seconds:
            pieces = build_pieces(self._task, range(first := len(durations) * batch.samples, first + batch.samples))
            started = time.perf_counter()
            result = batch.backward(self._engine, pieces)
            durations = [] if result is None else [*durations, time.perf_counter() - started]
        steps_on_card = device.type == "cuda" and not arguments.offload_optimizer
        value_seconds = GPU_VALUE_SECONDS if steps_on_card else CPU_VALUE_SECONDS
        return Speed(batch.samples, statistics.median(durations[1:]), value_seconds)


def check_speed(speed: Speed, run: RunSettings, seconds_per_step: float | None) -> Finding:
    text = f"{number(speed.batch_size / speed.batch_seconds)} samples/s, in micro-batches of {speed.batch_size}"
    # Under quotas a trainer cuts its micro-batches to fit, down to one sample.
    least_seconds = speed.batch_seconds / speed.batch_size if run.has_quotas else speed.batch_seconds
    if seconds_per_step and least_seconds > seconds_per_step * (run.staleness_limit + 1):
        can_lower = least_seconds > speed.batch_seconds / speed.batch_size
        fix = "lower --batch_size_per_step" if can_lower else "use a faster device, or help as --auxiliary"
        return Finding(
            "warn",
            f"{text}, which take {number(speed.batch_seconds)} s and would be dropped as late, "
            f"since the run steps every {number(seconds_per_step)} s; {fix}",
        )
    return Finding("ok", text)
