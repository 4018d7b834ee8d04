"""The optimizer's options over time: the leader decides them, and each commit carries them."""

import contextlib
import copy
import inspect
import math
import numbers
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, OneCycleLR, PolynomialLR, ReduceLROnPlateau

from hivetrain.muon import Muon
from hivetrain.protocol.commit import Commit, Outcome
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.manifest import Options
from hivetrain.replica.adam_rounding import rounded_options
from hivetrain.strategies.norms import AccurateNorms
from hivetrain.strategies.shards import WHOLE, Shards

# These choose a kernel or name things. They do not change the step, so each peer keeps its own.
_LOCAL_OPTIONS = frozenset({"params", "param_names", "foreach", "fused", "capturable", "differentiable"})

OutcomeAt = Callable[[int], Outcome]


class SampleScheduler(LRScheduler):
    """Scales each group's rate by `factor(steps, outcome)`, where the outcome is that of the run's last step."""

    def __init__(
        self, optimizer: torch.optim.Optimizer, factor: Callable[[int, Outcome], float], settings: dict[str, Any]
    ) -> None:
        """`settings` describe the factor. A checkpoint keeps them, so that another run can tell if its own differ."""
        self.factor, self.settings, self.samples = factor, settings, 0
        self.data: DataProgress | None = None
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        return [base * self.factor(self.last_epoch, Outcome(None, self.samples, self.data)) for base in self.base_lrs]

    def state_dict(self) -> dict[str, Any]:
        # The replica saves the data's progress.
        return {key: value for key, value in super().state_dict().items() if key not in ("factor", "data")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict | {"settings": self.settings})


def scheduler_state(scheduler: LRScheduler) -> dict[str, Any]:
    """Without functions, which each peer has of its own. torch 2.9 leaves one in the state of `SWALR`."""
    return {key: value for key, value in scheduler.state_dict().items() if not inspect.isfunction(value)}


def plain_options(values: Mapping[str, Any]) -> Options:
    """The entries that are numbers, strings or tuples of them."""
    options: Options = {}
    for key, value in values.items():
        if key in _LOCAL_OPTIONS:
            continue
        if _is_scalar(value):
            options[key] = _scalar(value)
        elif isinstance(value, tuple | list) and value and all(map(_is_scalar, value)):
            options[key] = tuple(map(_scalar, value))
    return options


def _is_scalar(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return value.numel() == 1
    return value is None or isinstance(value, str) or (isinstance(value, numbers.Real) and abs(float(value)) < 2**62)


def _scalar(value: Any) -> Any:
    return value.item() if hasattr(value, "item") else value


def _same_rate(one: Options, other: Options) -> bool:
    own, run = one.get("lr"), other.get("lr")
    return not (isinstance(own, float) and isinstance(run, float)) or math.isclose(own, run, rel_tol=1e-6)


def _advance(scheduler: LRScheduler, outcome: Outcome) -> None:
    if isinstance(scheduler, SampleScheduler):
        scheduler.samples, scheduler.data = outcome.total_samples, outcome.data
    if not isinstance(scheduler, ReduceLROnPlateau):
        scheduler.step()
    elif outcome.loss is not None:
        scheduler.step(outcome.loss)


class Schedule:
    """The optimizer's options at each step. The replica's thread advances it, while the leader reads ahead of it."""

    def __init__(self, optimizer: torch.optim.Optimizer, scheduler: LRScheduler | None) -> None:
        self.scheduler = scheduler
        self.step = 0
        self._optimizer = optimizer
        self._lock = threading.Lock()
        # Entries of the groups that the optimizer itself writes, such as a step count. They are state, not options.
        self.state_keys: set[str] = set()
        self._start = self.options(), copy.deepcopy(scheduler.state_dict()) if scheduler else {}
        # The options that the caller had set, while a commit's stand in for them.
        self._displaced: tuple[Options, ...] | None = None
        # The groups' options, while scaled and rounded ones stand in for them during a step.
        self._unadjusted: tuple[Options, ...] | None = None
        self._ahead: tuple[int, LRScheduler] | None = None
        # Whether this peer would have chosen the last commit's rates itself.
        self.is_the_runs = True
        # The organiser's factor on every rate. It stays out of the groups, or a scheduler would build on it.
        self.rate_scale: float | None = None
        self._is_portable = True

    def options(self) -> tuple[Options, ...]:
        return tuple(map(plain_options, self._optimizer.param_groups))

    def group_state(self) -> list[Options]:
        return [{key: options[key] for key in self.state_keys & options.keys()} for options in self.options()]

    def load_group_state(self, groups: Sequence[Options]) -> None:
        for group, state in zip(self._optimizer.param_groups, groups, strict=True):
            group.update(values := plain_options(state))
            self.state_keys |= values.keys()

    def set_options(self, groups: Sequence[Options]) -> None:
        for group, options in zip(self._optimizer.param_groups, groups, strict=True):
            for key in options.keys() & group.keys() - _LOCAL_OPTIONS - self.state_keys:
                if isinstance(group[key], torch.Tensor):
                    group[key].fill_(options[key])
                else:
                    group[key] = options[key]

    def take_options(self, groups: tuple[Options, ...]) -> None:
        """Adopt the run's options. A peer does so when it starts to lead, if it has no scheduler to set them."""
        with self._lock:
            if self._displaced is None:
                self.set_options(groups)
            else:
                self._displaced = groups

    def begin(self, commit: Commit) -> None:
        with self._lock:
            self._displaced = self.options()
            self.set_options(commit.groups)
            self.rate_scale, self._is_portable = commit.latest_rate_scale, commit.portable
            if commit.outer is None:
                self.is_the_runs = all(map(_same_rate, self._displaced, commit.groups))

    def step_optimizer(self, shards: Shards = WHOLE) -> None:
        earlier = self.options()
        # These take no norm of a whole tensor, and are spared the cost of watching for one.
        may_take_norms = type(self._optimizer) not in (torch.optim.Adam, torch.optim.AdamW, Muon)
        watches = may_take_norms and (self._is_portable or shards.count > 1)
        with (
            self._adjusted_options(earlier),
            AccurateNorms(shards.joined_norm) if watches else contextlib.nullcontext(),
        ):
            self._optimizer.step()
        for before, after in zip(earlier, self.options(), strict=True):
            self.state_keys.update(key for key, _ in after.items() - before.items())

    @contextlib.contextmanager
    def _adjusted_options(self, unadjusted: tuple[Options, ...]) -> Iterator[None]:
        """Scale and round the options for one step only, so that neither the caller nor a scheduler builds on them."""
        groups = self._optimizer.param_groups
        changes = [self._adjustments(group) for group in groups]
        originals = [{key: group[key] for key in change} for group, change in zip(groups, changes, strict=True)]
        try:
            with self._lock:
                self._unadjusted = unadjusted
                for group, change in zip(groups, changes, strict=True):
                    group.update(change)
            yield
        finally:
            with self._lock:
                for group, original in zip(groups, originals, strict=True):
                    group.update(original)
                self._unadjusted = None

    def _adjustments(self, group: Mapping[str, Any]) -> dict[str, Any]:
        is_scaled = self.rate_scale is not None and group.get("lr") is not None
        scaled = {"lr": group["lr"] * self.rate_scale} if is_scaled else {}
        return scaled | rounded_options(self._optimizer, {**group, **scaled}) if self._is_portable else scaled

    def finish(self, commit: Commit, leads: bool) -> None:
        with self._lock:
            if leads and self._displaced is not None:
                # The leader's caller may have set a new rate since this commit was signed.
                self.set_options(self._displaced)
            self._displaced = None
            self.advance(commit.outcome)
            if commit.outer is not None and not leads:
                self.is_the_runs = all(map(_same_rate, self.options(), commit.outer.next_groups))
                self.set_options(commit.outer.next_groups)
            self.step = commit.step

    def advance(self, outcome: Outcome) -> None:
        if self.scheduler is not None:
            # torch warns if the optimizer has never stepped, which with local steps a coordinator's never does.
            self._optimizer._opt_called = True  # type: ignore[attr-defined]
            _advance(self.scheduler, outcome)

    @property
    def is_a_function(self) -> bool:
        """Whether the rates follow from the run's progress alone, and not from the rates before them."""
        return self.scheduler is None or isinstance(self.scheduler, LambdaLR | SampleScheduler)

    def lasts_until(self, step: int) -> bool:
        """False for a caller's scheduler that is known to have raised an error by then, or to have reached zero."""
        if isinstance(scheduler := self.scheduler, LambdaLR):
            return any(factor(step - 1) for factor in scheduler.lr_lambdas)
        if isinstance(scheduler, OneCycleLR):
            return step <= scheduler.total_steps
        return not isinstance(scheduler, PolynomialLR) or step <= scheduler.total_iters

    def restore(self, step: int, state: dict[str, Any] | None) -> None:
        """Take up this peer's own saved schedule."""
        scheduler = self.scheduler
        with self._lock:
            self.step, self._ahead = step, None
            if scheduler is not None and state is not None:
                scheduler.load_state_dict(state)
            if scheduler is not None and self.is_a_function:
                # The function is not saved, and may have changed, as it does when `max_steps` is raised.
                with warnings.catch_warnings(action="ignore"):
                    self.set_options([{"lr": float(rate)} for rate in scheduler.get_lr()])

    def set_data(self, data: DataProgress | None) -> None:
        """Tell the scheduler how far the run is through its data. Call it after `restore` or `seek`."""
        if isinstance(self.scheduler, SampleScheduler):
            self.scheduler.data = data
            self.restore(self.step, None)

    def seek(self, step: int, outcome_at: OutcomeAt) -> None:
        """Run the scheduler to `step`. Its state is never taken from a peer, because no fingerprint covers it."""
        with self._lock, warnings.catch_warnings():
            # torch warns when a scheduler steps before its optimizer has.
            warnings.simplefilter("ignore")
            if self.scheduler is not None:
                if step < self.step:
                    self.step = 0
                    self.scheduler.load_state_dict(copy.deepcopy(self._start[1]))
                    self.set_options(self._start[0])
                for passed in range(self.step + 1, step + 1):
                    _advance(self.scheduler, outcome_at(passed))
            self.step, self._ahead = step, None

    def options_after(self, step: int, outcome_at: OutcomeAt) -> tuple[Options, ...]:
        """The options for the commit that follows `step`, which the replica may not have reached."""
        with self._lock:
            current = self._displaced or self._unadjusted or self.options()
            if self.scheduler is None or step == self.step:
                self._ahead = None
                return current
            reached, scheduler = self._ahead or (self.step, self._detached_scheduler(current))
            for passed in range(reached + 1, step + 1):
                _advance(scheduler, outcome_at(passed))
            self._ahead = step, scheduler
            return tuple(map(plain_options, scheduler.optimizer.param_groups))

    def _detached_scheduler(self, options: Sequence[Options]) -> LRScheduler:
        assert self.scheduler is not None
        real = self._optimizer
        groups = [dict(group) for group in options]
        stand_in = SimpleNamespace(param_groups=groups, defaults=real.defaults, step=real.step, _opt_called=True)
        # A schedule's function may be a method of an object that holds the whole model.
        shared = {id(function): function for function in _functions_in(self.scheduler)}
        return copy.deepcopy(self.scheduler, {**shared, id(real): stand_in})


def _functions_in(value: Any) -> Iterator[Any]:
    if isinstance(value, LRScheduler):
        value = list(vars(value).values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from _functions_in(item)
    elif callable(value) and not isinstance(getattr(value, "__self__", None), LRScheduler):
        yield value
