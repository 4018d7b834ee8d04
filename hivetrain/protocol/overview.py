"""The leader's view of a run at one moment, for `hivetrain status` and the dashboard."""

from typing import Annotated, Literal

from pydantic import Field

from hivetrain.protocol.commit import Term
from hivetrain.protocol.invitations import Claim
from hivetrain.protocol.orders import Order
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Count, Message, PeerId, Record, Text

# Past this many, those that have left with the fewest samples are not listed.
MAX_LISTED_PEERS = 4096

# `waiting` is for trainers, and `computing` for their samples.
Phase = Literal["waiting", "computing", "exchanging", "paused", "finished"]
# In any other phase no samples are committed, so every speed is shown as 0.
TRAINING_PHASES = ("computing", "exchanging")
# `slow` is benched: no round waits for it. `idle` is in sync, and has reported no work for a while.
PeerState = Literal["joining", "training", "idle", "slow", "serving", "left", "banned"]
PeerRole = Literal["trainer", "coordinator", "validator", "auxiliary"]
Amount = Annotated[float, Field(ge=0)]


class PeerView(Record):
    peer: PeerId
    # What it calls itself, or else its invitation's name. Empty if it has neither.
    name: Text = ""
    role: PeerRole = "trainer"
    state: PeerState
    # Committed, in the whole run.
    samples: Count = 0
    # These two are None in a run that has never had a validator.
    verified: Count | None = None
    score: float | None = None
    # Its committed samples over the last steps that it was there for.
    samples_per_second: Amount = 0.0
    # Seconds. None for one that left before this leader's term.
    last_seen: Amount | None = None
    # Whether others can dial it, which it must be to reduce.
    reachable: bool = False
    # Mbit/s, by its own word.
    bandwidth: Amount | None = None
    # Why it is banned, or why its work was last rejected.
    reason: Text = ""


class GetOverview(Message, tag="GetOverview"):
    """A closed run answers a stranger that shows an invitation, or the word of a peer that it admits."""

    claim: Claim | None = None
    # A `Deputy`, signed by that peer.
    voucher: Signed | None = None


class Overview(Message, tag="Overview"):
    run_id: Text
    strategy: Text
    compression: Text
    parameters: Count
    leader: PeerId
    term: Term
    phase: Phase
    step: Count
    # About, if the run ends by tokens or epochs.
    last_step: Count | None
    total_samples: Count
    total_tokens: Count | None
    # What the run trains on, in a sentence, and how many times it has been through that.
    data: Text = ""
    epoch: Amount | None = None
    # Toward the next step.
    round_samples: Count
    target_batch_size: Count | None
    window_seconds: Amount | None
    window_left: Amount | None
    min_peers: Count
    # Of the last step.
    loss: float | None
    learning_rate: float | None
    # The first is the sum of the peers' speeds. Both are None before the first step, and neither counts a pause.
    samples_per_second: Amount | None
    seconds_per_step: Amount | None
    # Until the run's end, at the last minute's pace.
    seconds_left: Amount | None
    # The sum of the organiser's.
    order: Order | None
    # Those with the most samples first.
    peers: Annotated[tuple[PeerView, ...], Field(max_length=MAX_LISTED_PEERS)]

    @property
    def trainers(self) -> int:
        return sum(peer.state in ("training", "idle", "slow") for peer in self.peers)
