"""What a reducer of a validated run keeps of its last rounds, and both ends of a validator's request for it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hivetrain.errors import ProtocolError
from hivetrain.protocol.messages import Contact, Contribution, End, GetInputs, Input, Plan, Reduced
from hivetrain.protocol.signing import has_ed25519_signature
from hivetrain.protocol.wire import Payload, digest
from hivetrain.transport.interface import Transport
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import MAX_PAYLOAD, Stream

# More than the fewest rounds are kept only within the byte budget. That gives a fast run's validator time to ask.
FEWEST_ROUNDS_KEPT, _MOST_ROUNDS_KEPT, _BYTES_KEPT = 3, 64, 32 << 20


@dataclass
class RetainedPart:
    """One part of one round."""

    # The inputs by contributor, including those that were refused.
    inputs: dict[str, tuple[Contribution, Payload]] = field(default_factory=dict)
    result: tuple[Reduced, Payload] | None = None


def is_signed(plan: Plan, peer: str, contribution: Contribution, payload: Payload) -> bool:
    """Whether that peer sent this part, for that plan's round."""
    as_sent = contribution.model_copy(update={"round": plan.signed_for.get(peer, plan.round)})
    text = as_sent.signed_text(digest(payload))
    return has_ed25519_signature(plan.keys.get(peer, b""), contribution.signature, text)


class RetainedInputs:
    """The inputs and results of this reducer's recent rounds. Use it on the event loop."""

    def __init__(self) -> None:
        self._rounds: dict[int, dict[int, RetainedPart]] = {}
        self._bytes: dict[int, int] = {}

    def opened(self, round_number: int) -> None:
        self._rounds[round_number], self._bytes[round_number] = {}, 0
        while len(self._rounds) > (
            FEWEST_ROUNDS_KEPT if sum(self._bytes.values()) > _BYTES_KEPT else _MOST_ROUNDS_KEPT
        ):
            del self._bytes[oldest := next(iter(self._rounds))], self._rounds[oldest]

    def keep_input(self, peer: str, contribution: Contribution, payload: Payload) -> None:
        if (parts := self._rounds.get(contribution.round)) is not None:
            parts.setdefault(contribution.part, RetainedPart()).inputs[peer] = contribution, payload
            self._bytes[contribution.round] += payload.nbytes

    def keep_result(self, reduced: Reduced, payload: Payload) -> None:
        if (parts := self._rounds.get(reduced.round)) is not None:
            parts.setdefault(reduced.part, RetainedPart()).result = reduced, payload

    def select(self, request: GetInputs) -> dict[int, RetainedPart]:
        parts = self._rounds.get(request.round, {})
        found = {part: parts[part] for part in request.parts if part in parts}
        if (peers := request.peers) is None:
            return {part: RetainedPart(dict(each.inputs), each.result) for part, each in found.items()}
        return {
            part: RetainedPart({p: each.inputs[p] for p in peers if p in each.inputs}) for part, each in found.items()
        }

    async def send(self, stream: Stream, request: GetInputs) -> None:
        for frame in _frames(self.select(request)):
            stream.send(*frame)
            await stream.flush()
        stream.send(End())


def _frames(retained_inputs: dict[int, RetainedPart]) -> Iterator[tuple[Input | Reduced, Payload]]:
    for retained in retained_inputs.values():
        for peer, (contribution, payload) in retained.inputs.items():
            yield Input(peer=peer, contribution=contribution), payload
        if retained.result is not None:
            yield retained.result


async def download_retained_inputs(
    node: Transport, reducer: Contact, request: GetInputs, contributors: Sequence[str]
) -> dict[int, RetainedPart]:
    """Download a reducer's inputs. It accepts only what was asked for, and does not verify the contents."""
    retained_inputs = {part: RetainedPart() for part in request.parts}
    wanted = set(contributors if request.peers is None else request.peers)
    async with ask(node, reducer, request) as stream:
        for _ in range(len(retained_inputs) * (len(wanted) + 1) + 1):
            match await stream.answer(MAX_PAYLOAD):
                case Input(peer=peer, contribution=sent), payload if peer in wanted and sent.part in retained_inputs:
                    retained_inputs[sent.part].inputs[peer] = sent, payload
                case Reduced() as reduced, payload if reduced.part in retained_inputs:
                    retained_inputs[reduced.part].result = reduced, payload
                case End(), _:
                    return retained_inputs
                case _:
                    break
    raise ProtocolError(f"{reducer.peer} sent more than the inputs that were asked for")
