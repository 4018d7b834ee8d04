"""How a large message reaches every member, while the leader sends only a few copies of it.

The leader gives the message to some *forwarders*, and tells every other member its hash and which forwarder to ask.
The tree has only these two levels, so a forwarder waits for nobody but the leader, and can delay only its own askers.
"""

import itertools

from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.messages import Broadcast, BroadcastNotice, Committed, Encoding, Plan
from hivetrain.protocol.wire import Message, digest, encode_message

# A message whose copies add up to less than this goes straight to everyone, which saves a round trip or two.
LEAST_BYTES_FORWARDED = 1 << 20
# Together these cover a run of the most members.
MOST_FORWARDERS, MOST_ASKERS_EACH = 32, 32


class Forwarding:
    def __init__(self, me: str, member_table: MemberTable) -> None:
        self._me, self._member_table = me, member_table

    def route(self, message: Message, encoded: bytes, now: float) -> dict[str, bytes]:
        """Return the encoded messages that some members get in place of this one. The rest get it as it is."""
        members = self._member_table.members
        # Only these grow with the run. The others are small, and some must arrive even as the leader goes.
        if not isinstance(message, Plan | Committed | Encoding) or len(encoded) * len(members) < LEAST_BYTES_FORWARDED:
            return {}
        others = {peer: each for peer, each in members.items() if peer != self._me and each.in_forwarding.until <= now}
        able = [each.contact for each in self._member_table.able_to_forward(now) if each.contact.peer in others]
        forwarders = able[:MOST_FORWARDERS]
        for contact in forwarders:
            del others[contact.peer]
        if not forwarders or not others:
            return {}
        body_hash, whole = digest(encoded), encode_message(Broadcast(body=encoded))
        notices = [
            (contact.peer, encode_message(BroadcastNotice(hash=body_hash, size=len(encoded), forwarder=contact)))
            for contact in forwarders
        ]
        routes = {}
        askers = itertools.islice(others.items(), len(forwarders) * MOST_ASKERS_EACH)
        for (peer, member), (forwarder, notice) in zip(askers, itertools.cycle(notices)):
            member.forwarder, routes[forwarder], routes[peer] = forwarder, whole, notice
        return routes

    def fell_back(self, peer: str, now: float) -> None:
        """Handle a member that had to ask the leader for a message.

        Either end may be at fault, so both get their own copies for a while. That also limits how often a member can
        accuse another.
        """
        members = self._member_table.members
        if (member := members.get(peer)) is None or member.forwarder is None:
            return
        forwarder, member.forwarder = self._member_table.last_state(member.forwarder), None
        member.in_forwarding.record_failure(now)
        if forwarder is not None:
            forwarder.in_forwarding.record_failure(now)
