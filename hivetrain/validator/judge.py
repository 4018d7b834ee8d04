"""The slow half of validating a step: whether each picked peer's work is what it claims."""

from hivetrain.protocol.verdicts import Verdict
from hivetrain.strategies.layout import Layout
from hivetrain.swarm.context import RunContext
from hivetrain.validator.case import UNSETTLED, Case, Result
from hivetrain.validator.gain import LossGain
from hivetrain.validator.reducers import is_sound
from hivetrain.validator.replay import Replay
from hivetrain.validator.workbench import Workbench


class Judge:
    def __init__(self, context: RunContext, bench: Workbench) -> None:
        settings, self._codec = context.manifest.settings, context.codec
        layout = Layout(settings, [tuple(parameter.shape) for parameter in bench.trained])
        self._method = LossGain(bench, self._codec, layout) if settings.steps_locally else Replay(bench, self._codec)

    def verdicts(self, case: Case) -> list[Verdict]:
        results = {peer: self._examine(case, peer) for peer in case.work}
        for peer, twin in case.twins.items():
            # Only one of two like updates can fit its sender's batches.
            if results.get(twin, UNSETTLED).finding == "passed" and results.get(peer, UNSETTLED).finding in (
                "weak",
                "wrong",
            ):
                results[peer] = Result("wrong", f"its update is a copy of that of {twin}")
        return [Verdict(peer=peer, finding=found, reason=why) for peer, (found, why) in results.items() if found]

    def _examine(self, case: Case, peer: str) -> Result:
        work, share = case.work[peer], case.share_of(peer)
        if not all(is_sound(self._codec, payload, len(case.parts[part])) for part, (_, payload) in work.items()):
            return Result("wrong", "it signed a part that is malformed or not finite")
        if share is None:
            return Result("weak", "it sent parts, and no statement of where they came from") if work else UNSETTLED
        if share.claimed_samples > share.samples:
            why = f"it claimed {share.claimed_samples} samples in one round; if that is true, lower batch_size_per_step"
            return Result("wrong", why)
        return self._method.check(case, share) if 2 * len(work) > len(case.parts) else UNSETTLED
