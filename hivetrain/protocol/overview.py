"""The leader's view of a run at one moment, for `hivetrain status` and the dashboard."""

from typing import Annotated, Literal

from pydantic import Field

from hivetrain.protocol.commit import Term
from hivetrain.protocol.hotkeys import Hotkey, Uid
from hivetrain.protocol.invitations import Claim
from hivetrain.protocol.orders import Order
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import Count, Message, PeerId, Record, Text

# Beyond this many peers, the list drops those that have left, starting with the fewest samples.
MAX_LISTED_PEERS = 4096

# In `waiting` the run has too few trainers. In `computing` it waits for their samples.
Phase = Literal["waiting", "computing", "exchanging", "paused", "finished"]
# In any other phase no samples are committed, so every speed is shown as 0.
TRAINING_PHASES = ("computing", "exchanging")
# `slow` means backed off: no round waits for the peer. `idle` means in sync, but with no recent work.
PeerState = Literal["joining", "training", "idle", "slow", "serving", "left", "banned"]
PeerRole = Literal["trainer", "coordinator", "validator", "auxiliary"]
Amount = Annotated[float, Field(ge=0)]


class PeerView(Record):
    peer: PeerId
    # The peer's display name, or else the name on its invitation. Empty if it has neither.
    name: Text = ""
    role: PeerRole = "trainer"
    state: PeerState
    # The peer's committed samples in the whole run.
    samples: Count = 0
    # These two are None in a run that has never had a validator.
    verified: Count | None = None
    score: float | None = None
    # Measured from committed samples, over the recent steps that the peer was present for.
    samples_per_second: Amount = 0.0
    # Seconds since the peer was last heard. None if it left before this leader's term.
    last_seen: Amount | None = None
    # Whether others can dial the peer. Only then can it reduce.
    reachable: bool = False
    # In Mbit/s, as the peer states it.
    bandwidth: Amount | None = None
    # Why it is banned, or why its work was last rejected.
    reason: Text = ""
    # In a subnet: the peer's hotkey, that hotkey's uid while it is registered, and the peer's share of the weights.
    hotkey: Hotkey | None = None
    uid: Uid | None = None
    weight: Amount | None = None


class GetOverview(Message, tag="GetOverview"):
    """Asks the leader for an `Overview`. In a closed run, an outsider must show an invitation or a voucher."""

    claim: Claim | None = None
    # A `Delegation` to the asker, signed by a peer that the run admits.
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
    # The run's last step, which is an estimate if it ends by tokens or epochs.
    last_step: Count | None
    total_samples: Count
    total_tokens: Count | None
    # What the run trains on, in a sentence, and how many times it has been through that.
    data: Text = ""
    epoch: Amount | None = None
    # The samples collected so far for the next step.
    round_samples: Count
    target_batch_size: Count | None
    window_seconds: Amount | None
    window_left: Amount | None
    min_peers: Count
    netuid: Count | None = None
    # The loss and learning rate of the last step.
    loss: float | None
    learning_rate: float | None
    # `samples_per_second` is the sum of the peers' speeds. Both are None before the first step, and ignore pauses.
    samples_per_second: Amount | None
    seconds_per_step: Amount | None
    # The time until the run ends, at the last minute's pace.
    seconds_left: Amount | None
    # All the organiser's orders, merged into one.
    order: Order | None
    # The peers with the most samples come first.
    peers: Annotated[tuple[PeerView, ...], Field(max_length=MAX_LISTED_PEERS)]

    @property
    def trainers(self) -> int:
        return sum(peer.state in ("training", "idle", "slow") for peer in self.peers)
