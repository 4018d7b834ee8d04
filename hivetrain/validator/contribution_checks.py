"""The slow half of validating a step: whether each picked peer's work is what it claims."""

from collections.abc import Callable

from hivetrain.protocol.verdicts import Verdict
from hivetrain.strategies.layout import Layout
from hivetrain.swarm import Manager
from hivetrain.validator.loss_gain import LossGain
from hivetrain.validator.reducer_check import is_sound
from hivetrain.validator.replay import Replay
from hivetrain.validator.scratch_model import ScratchModel, StoppedError
from hivetrain.validator.step_record import UNCHECKED, VOID, Result, StepRecord

# With no target to bound a claim, one beyond both of these is not worth the time that it would take.
_SAMPLES_ALWAYS_CHECKED, _TYPICAL_SHARES_CHECKED = 2**16, 8


class ContributionChecks:
    def __init__(self, manager: Manager, scratch: ScratchModel, on_error: Callable[[Exception], None]) -> None:
        self._manager, self._codec, self._on_error = manager, manager.format.codec, on_error
        settings = manager.settings
        self._method: Replay | LossGain
        if settings.steps_locally:
            layout = Layout(settings, [tuple(parameter.shape) for parameter in scratch.trained])
            self._method = LossGain(scratch, self._codec, layout, settings.local_batch_size or 1)
        else:
            self._method = Replay(scratch, self._codec)

    def verdicts(self, case: StepRecord) -> list[Verdict]:
        results = {peer: self._try_to_examine(case, peer) for peer in case.work}
        for peer, twin in case.twins.items():
            # Only one of two like updates can fit its sender's batches.
            findings = results.get(twin, UNCHECKED).finding, results.get(peer, UNCHECKED).finding
            if findings in (("passed", "weak"), ("passed", "wrong")):
                results[peer] = Result("wrong", f"its update is a copy of that of {twin}")
        samples = {share.peer: share.samples for share in case.entry.commit.shares}
        return [
            Verdict(peer=peer, finding=found, reason=why, samples=samples.get(peer, 0), total_samples=case.totals[peer])
            for peer, (found, why) in results.items()
            if found
        ]

    def _try_to_examine(self, case: StepRecord, peer: str) -> Result:
        try:
            return self._examine(case, peer)
        except StoppedError:
            raise
        except Exception as error:  # noqa: BLE001 - a task may be a user's code, and one peer must not shield the rest
            self._on_error(error)
            return UNCHECKED

    def _examine(self, case: StepRecord, peer: str) -> Result:
        work, share = case.work[peer], case.share_of(peer)
        if not all(is_sound(self._codec, payload, len(case.parts[part])) for part, (_, payload) in work.items()):
            return Result("wrong", "it signed a part that is malformed or not finite")
        if share is None:
            # A reducer can keep a peer's statement out of a commit, and so can a broken link.
            is_its_fault = work and peer in case.in_the_mean and peer not in case.plan.dropped
            return Result("weak", "it sent parts, and no statement of their samples") if is_its_fault else UNCHECKED
        # Not by an order's target, since the leader does not cut counts down to that.
        if self._manager.run.description.manifest.settings.target_batch_size is None:
            typical = case.typical_samples if len(case.entry.commit.shares) > 2 else 0
            if share.claimed_samples > max(_SAMPLES_ALWAYS_CHECKED, _TYPICAL_SHARES_CHECKED * typical):
                return VOID
        elif share.claimed_samples > share.samples:
            why = f"it claimed {share.claimed_samples} samples in one round; if that is true, lower batch_size_per_step"
            return Result("wrong", why)
        if not work:
            return VOID
        result = self._method.check(case, share)
        # Own data shows less in a fraction of an update, and it may be the reducers that kept the rest.
        is_partial = isinstance(self._method, LossGain) and 2 * len(work) <= len(case.parts)
        return VOID if is_partial and result.finding == "weak" else result
