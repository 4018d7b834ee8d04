"""The access list: who is invited, who has joined, who is banned, and what the founder has ordered.

The leader's list is the authoritative one, and every member has a copy. It is kept apart from the commit log, so that
no rollback lifts a ban or undoes an order.
"""

import contextlib
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from pydantic import Field

from hivetrain.config.run import RunSettings
from hivetrain.errors import ProtocolError
from hivetrain.protocol.hotkeys import Hotkeys, Registration
from hivetrain.protocol.invitations import Claim, Invitation
from hivetrain.protocol.keyring import SecretChange
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.orders import Order
from hivetrain.protocol.signing import PublicKey, Signed
from hivetrain.protocol.wire import Count, IfAny, Record, Text

EXPIRED, REVOKED = "has expired", "was revoked"


class Ruling(Record):
    # A peer's id, or an invitation's key in hexadecimal.
    subject: Annotated[str, Field(pattern=r"^[0-9A-Za-z]{1,64}$")]
    # Between two rulings on one subject, the higher serial wins. On a tie, the ban wins.
    serial: Count
    bars: bool
    reason: Text


class AccessEntries(Record):
    invitations: Annotated[tuple[Signed, ...], IfAny] = ()
    claims: Annotated[tuple[Claim, ...], IfAny] = ()
    rulings: Annotated[tuple[Ruling, ...], IfAny] = ()
    orders: Annotated[tuple[Signed, ...], IfAny] = ()
    secrets: Annotated[tuple[Signed, ...], IfAny] = ()
    # In a subnet: each peer's signed `HotkeyLink`, and the leader's word on each hotkey.
    links: Annotated[tuple[Signed, ...], IfAny] = ()
    registrations: Annotated[tuple[Registration, ...], IfAny] = ()

    def __bool__(self) -> bool:
        return any(entries for _, entries in self)


class Denial(NamedTuple):
    reason: str
    # False if the peer is merely unknown, which a newer access list may change.
    is_bar: bool


class AccessList:
    def __init__(self, founder: PublicKey, genesis: str) -> None:
        self.genesis = genesis
        self.invitations: dict[bytes, Invitation] = {}
        self.claims: dict[bytes, Claim] = {}
        self.hotkeys = Hotkeys(genesis)
        # All the founder's orders, merged into one.
        self.order: Order | None = None
        self.largest_ordered_target = 0
        self._orders: dict[int, tuple[Signed, Order]] = {}
        self._secret_changes: dict[int, tuple[Signed, SecretChange]] = {}
        self._founder = founder
        self._signed: dict[bytes, Signed] = {}
        self._rulings: dict[str, Ruling] = {}
        self._keys_of: dict[str, list[bytes]] = {}

    def whole(self) -> AccessEntries:
        return AccessEntries(
            invitations=tuple(self._signed.values()),
            claims=tuple(self.claims.values()),
            rulings=tuple(self._rulings.values()),
            orders=tuple(self.orders.values()),
            secrets=tuple(signed for signed, _ in self._secret_changes.values()),
            links=tuple(signed for signed, _ in self.hotkeys.links.values()),
            registrations=tuple(self.hotkeys.registrations.values()),
        )

    def secret_changes(self) -> list[SecretChange]:
        """The changes of the run's secret, oldest first. Safe to call from any thread."""
        return [self._secret_changes[serial][1] for serial in sorted(self._secret_changes)]

    @property
    def orders(self) -> dict[int, Signed]:
        """The signed orders by serial number, oldest first."""
        return {serial: self._orders[serial][0] for serial in sorted(self._orders)}

    def steered(self, settings: RunSettings) -> RunSettings:
        return settings if self.order is None else self.order.applied_to(settings)

    def credentials(self, peers: Iterable[str]) -> AccessEntries:
        """Return the entries that prove to anyone that these peers were invited."""
        keys = [key for peer in dict.fromkeys(peers) for key in self._good_keys(peer)[-1:]]
        return AccessEntries(
            invitations=tuple(self._signed[key] for key in keys), claims=tuple(self.claims[key] for key in keys)
        )

    def merge(self, entries: AccessEntries, overrule: bool = False) -> AccessEntries:
        """Add the entries, and return the new ones. Forged entries are skipped.

        A claim replaces another peer's claim to the same invitation only if `overrule` is set.
        """
        return AccessEntries(
            invitations=tuple(filter(self._add_invitation, entries.invitations)),
            claims=tuple(claim for claim in entries.claims if self._add_claim(claim, overrule)),
            rulings=tuple(filter(self._add_ruling, entries.rulings)),
            orders=tuple(filter(self._add_order, entries.orders)),
            secrets=tuple(filter(self._add_secret_change, entries.secrets)),
            links=tuple(filter(self.hotkeys.add_link, entries.links)),
            registrations=tuple(filter(self.hotkeys.add_registration, entries.registrations)),
        )

    def _add_secret_change(self, signed: Signed) -> bool:
        with contextlib.suppress(ProtocolError):
            change = self._founder.open(SecretChange, signed)
            if change.genesis == self.genesis and change.serial not in self._secret_changes:
                self._secret_changes[change.serial] = signed, change
                return True
        return False

    def _add_order(self, signed: Signed) -> bool:
        with contextlib.suppress(ProtocolError):
            order = self._founder.open(Order, signed)
            if order.genesis == self.genesis and order.serial not in self._orders:
                self._orders[order.serial] = signed, order
                self.largest_ordered_target = max(self.largest_ordered_target, order.target_batch_size or 0)
                self.order = Order.sum_of(each for _, each in self._orders.values())
                return True
        return False

    def _add_invitation(self, signed: Signed) -> bool:
        with contextlib.suppress(ProtocolError):
            invitation = self._founder.open(Invitation, signed)
            if invitation.genesis == self.genesis and invitation.key not in self.invitations:
                self.invitations[invitation.key], self._signed[invitation.key] = invitation, signed
                return True
        return False

    def _add_claim(self, claim: Claim, overrule: bool) -> bool:
        earlier = self.claims.get(claim.key)
        if earlier is not None and (earlier.peer == claim.peer or not overrule):
            return False
        if claim.key not in self.invitations or not claim.is_genuine:
            return False
        if earlier is not None:
            self._keys_of[earlier.peer].remove(claim.key)
        self.claims[claim.key] = claim
        self._keys_of.setdefault(claim.peer, []).append(claim.key)
        return True

    def _add_ruling(self, ruling: Ruling) -> bool:
        earlier = self._rulings.get(ruling.subject)
        if earlier is not None and (ruling.serial, ruling.bars) <= (earlier.serial, earlier.bars):
            return False
        self._rulings[ruling.subject] = ruling
        return True

    def forget_rulings(self) -> None:
        """Forget what only the leader's word supports, before taking a new leader's whole list."""
        self._rulings = {}
        self.hotkeys.registrations.clear()

    def ruling(self, subject: str, bars: bool, reason: str = "") -> Ruling:
        """Make a ruling that overrides any that this list has on the subject."""
        serial = self._rulings[subject].serial + 1 if subject in self._rulings else 0
        return Ruling(subject=subject, serial=serial, bars=bars, reason=reason)

    def why_barred(self, subject: str) -> str | None:
        ruling = self._rulings.get(subject)
        return ruling.reason if ruling is not None and ruling.bars else None

    def why_hotkey_is_banned(self, hotkey: str | None) -> str | None:
        """A ban on any of a hotkey's peers is a ban on the hotkey."""
        bans = ((peer, self.why_barred(peer)) for peer in self.hotkeys.peers_of(hotkey))
        return next((f"the hotkey is banned, as its peer {peer}: {why}" for peer, why in bans if why is not None), None)

    def peers_affected_by(self, news: AccessEntries) -> set[str]:
        """The peers that these entries may have put out of the run."""
        guests = {key.hex(): claim.peer for key, claim in self.claims.items()} if news.rulings else {}
        barred = {guests.get(each.subject, each.subject) for each in news.rulings if each.bars}
        hotkeys = {*map(self.hotkeys.hotkey_of, barred), *(each.hotkey for each in news.registrations)}
        return barred.union(*map(self.hotkeys.peers_of, hotkeys))

    def banned_peers(self) -> set[str]:
        """Safe to call from any thread."""
        barred = {ruling.subject for ruling in list(self._rulings.values()) if ruling.bars}
        return barred - {key.hex() for key in list(self.invitations)}

    def expiries(self, now: float) -> AccessEntries:
        over = (key.hex() for key, invitation in self.invitations.items() if invitation.expires_at <= now)
        return AccessEntries(
            rulings=tuple(self.ruling(key, True, EXPIRED) for key in over if self.why_barred(key) is None)
        )

    def name_of(self, peer: str) -> str | None:
        keys = self._keys_of.get(peer)
        return self.invitations[keys[-1]].name if keys else None

    def _good_keys(self, peer: str) -> list[bytes]:
        return [key for key in self._keys_of.get(peer, ()) if self.why_barred(key.hex()) is None]

    def objection(self, peer: str, manifest: Manifest) -> Denial | None:
        admission = manifest.settings.admission
        if peer == manifest.founder:
            return None
        if (why := self.why_barred(peer)) is not None:
            return Denial(f"this peer is banned from the run: {why}", is_bar=True)
        if (
            admission in ("secret", "open")
            or peer in manifest.named_peers
            or (admission == "invite" and self._good_keys(peer))
        ):
            return None
        if admission == "metagraph":
            return self._objection_to_miner(peer, manifest.settings.netuid)
        if admission == "listed":
            return Denial(f"the run admits only listed peers; ask its organiser to list this one, {peer}", False)
        if keys := self._keys_of.get(peer):
            return Denial(_void(self.why_barred(keys[-1].hex())), is_bar=True)
        return Denial("the run is by invitation; ask its organiser for a token, and pass it as --invite", False)

    def _objection_to_miner(self, peer: str, netuid: int | None) -> Denial | None:
        if (registration := self.hotkeys.registration_of(peer)) is None:
            return Denial(not_linked(netuid), is_bar=False)
        moved = f"its hotkey now runs as {registration.peer}; a hotkey has one peer" * (registration.peer != peer)
        why = self.why_hotkey_is_banned(registration.hotkey) or moved or registration.objection
        return Denial(why, is_bar=True) if why else None

    def why_unusable(self, claim: Claim) -> str | None:
        if claim.key not in self.invitations or not claim.is_genuine:
            return "the run does not know this invitation; ask its organiser for a new one"
        if (why := self.why_barred(claim.key.hex())) is not None:
            return _void(why)
        if self.claims.get(claim.key, claim).peer != claim.peer:
            return "this invitation is bound to another identity; use the folder that first used it, or ask for another"
        return None


def not_linked(netuid: int | None) -> str:
    return (
        f"the run admits the hotkeys of a Bittensor subnet; pass --netuid {netuid}, --wallet.name and --wallet.hotkey"
    )


def _void(why: str | None) -> str:
    return f"this peer's invitation {why}; ask the organiser for a new one"
