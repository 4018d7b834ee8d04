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

# In a run with no target batch size, a claim beyond both of these limits would take too long to check.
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
            self._method = Replay(scratch, self._codec, lambda: manager.settings.looks_ahead)

    def verdicts(self, record: StepRecord) -> list[Verdict]:
        results = {peer: self._try_to_examine(record, peer) for peer in record.work}
        for peer, twin in record.twins.items():
            # Of two similar updates only one can fit its sender's batches, so the one that fails is the copy.
            findings = results.get(twin, UNCHECKED).finding, results.get(peer, UNCHECKED).finding
            if findings in (("passed", "weak"), ("passed", "wrong")):
                results[peer] = Result("wrong", f"its update is a copy of that of {twin}")
        samples = {share.peer: share.samples for share in record.entry.commit.shares}
        return [
            Verdict(
                peer=peer, finding=found, reason=why, samples=samples.get(peer, 0), total_samples=record.totals[peer]
            )
            for peer, (found, why) in results.items()
            if found
        ]

    def _try_to_examine(self, record: StepRecord, peer: str) -> Result:
        try:
            return self._examine(record, peer)
        except StoppedError:
            raise
        except Exception as error:  # noqa: BLE001 - a task may be a user's code, and one peer must not shield the rest
            self._on_error(error)
            return UNCHECKED

    def _examine(self, record: StepRecord, peer: str) -> Result:
        work, share = record.work[peer], record.share_of(peer)
        if not all(is_sound(self._codec, payload, len(record.parts[part])) for part, (_, payload) in work.items()):
            return Result("wrong", "it signed a part that is malformed or not finite")
        if share is None:
            # A reducer can keep a peer's statement out of a commit, and so can a broken link.
            is_its_fault = work and peer in record.in_the_mean and peer not in record.plan.dropped
            return Result("weak", "it sent parts, and no statement of their samples") if is_its_fault else UNCHECKED
        # Use the manifest's target and not an ordered one, since the leader does not cap counts by a lowered target.
        if self._manager.run.description.manifest.settings.target_batch_size is None:
            typical = record.typical_samples if len(record.entry.commit.shares) > 2 else 0
            if share.claimed_samples > max(_SAMPLES_ALWAYS_CHECKED, _TYPICAL_SHARES_CHECKED * typical):
                return VOID
        elif share.claimed_samples > share.samples:
            why = f"it claimed {share.claimed_samples} samples in one round; if that is true, lower batch_size_per_step"
            return Result("wrong", why)
        if not work:
            return VOID
        result = self._method.check(record, share)
        # A fraction of an update shows less sign of the peer's own data, and the reducers may have withheld the rest.
        is_partial = isinstance(self._method, LossGain) and 2 * len(work) <= len(record.parts)
        return VOID if is_partial and result.finding == "weak" else result
