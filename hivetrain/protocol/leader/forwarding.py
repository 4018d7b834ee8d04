"""How a large message reaches every member, while the leader sends only a few copies of it.

The leader gives the message to some *forwarders*, and tells every other member its hash and which forwarder to ask.
The tree has only these two levels, so a forwarder waits for nobody but the leader, and can delay only its own askers.
"""

import itertools

from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.leader.slow_forwarders import Delivery, SlowForwarders
from hivetrain.protocol.messages import Broadcast, BroadcastNotice, Committed, Encoding, Plan
from hivetrain.protocol.wire import Message, digest, encode_message

# A message whose copies add up to less than this goes straight to everyone, which saves a round trip or two.
LEAST_BYTES_FORWARDED = 1 << 20
# Together these cover a run of the most members.
MOST_FORWARDERS, MOST_ASKERS_EACH = 32, 32
_MESSAGES_REMEMBERED = 64


class Forwarding:
    def __init__(self, me: str, member_table: MemberTable) -> None:
        self._me, self._member_table = me, member_table
        # Counts the rounds, so that the forwarders take turns with each member.
        self._turn = 0
        # The recent messages, by their hashes.
        self._deliveries: dict[bytes, Delivery] = {}
        self._slow = SlowForwarders()

    def route(self, message: Message, encoded: bytes, now: float) -> dict[str, bytes]:
        """Return the encoded messages that some members get in place of this one. The rest get it as it is."""
        members = self._member_table.members
        if isinstance(message, Plan) and not message.revision:
            self._turn += 1
            # The last round's commit may still be on its way to some members, so judge the round before it.
            self._slow.judge([each for each in self._deliveries.values() if each.turn == self._turn - 2], self._turn)
        # Only these grow with the run. The others are small, and some must arrive even as the leader goes.
        if not isinstance(message, Plan | Committed | Encoding) or len(encoded) * len(members) < LEAST_BYTES_FORWARDED:
            return {}
        others = {peer: each for peer, each in members.items() if peer != self._me and each.in_forwarding.until <= now}
        able = [each.contact for each in self._member_table.able_to_forward(now) if each.contact.peer in others]
        forwarders = [contact for contact in able if contact.peer not in self._slow][:MOST_FORWARDERS]
        for contact in forwarders:
            del others[contact.peer]
        if not forwarders or not others:
            return {}
        # A member has another forwarder in each round, so that a slow one cannot get it blamed for a slow link.
        first = self._turn % len(forwarders)
        askers = itertools.islice(others, len(forwarders) * MOST_ASKERS_EACH)
        sent_to = {peer: forwarders[place % len(forwarders)].peer for place, peer in enumerate(askers, first)}
        body_hash, whole = digest(encoded), encode_message(Broadcast(body=encoded))
        self._remember(body_hash, sent_to)
        notices = {
            contact.peer: encode_message(BroadcastNotice(hash=body_hash, size=len(encoded), forwarder=contact))
            for contact in forwarders
        }
        return dict.fromkeys(sent_to.values(), whole) | {peer: notices[each] for peer, each in sent_to.items()}

    def _remember(self, body_hash: bytes, sent_to: dict[str, str]) -> None:
        self._deliveries.pop(body_hash, None)
        self._deliveries[body_hash] = Delivery(self._turn, sent_to)
        if len(self._deliveries) > _MESSAGES_REMEMBERED:
            del self._deliveries[next(iter(self._deliveries))]

    def timed(self, peer: str, body_hash: bytes, seconds: float) -> None:
        """Note how long a member says that its forwarder took for a message."""
        if (delivery := self._deliveries.get(body_hash)) is not None and peer in delivery.sent_to:
            delivery.seconds[peer] = seconds

    def fell_back(self, peer: str, body_hash: bytes, now: float) -> None:
        """Handle a member that had to ask the leader for a message.

        Either the member or its forwarder for that message may be at fault, so both get their own copies for a while.
        The member can accuse nobody else during that time.
        """
        member = self._member_table.members.get(peer)
        accused = delivery.sent_to.pop(peer, None) if (delivery := self._deliveries.get(body_hash)) else None
        if member is None or accused is None or member.in_forwarding.until > now:
            return
        member.in_forwarding.record_failure(now)
        if (forwarder := self._member_table.last_state(accused)) is not None:
            forwarder.in_forwarding.record_failure(now)
