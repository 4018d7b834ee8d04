"""Audits the commit log: every signature and link, and that each peer's credit follows from it."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from hivetrain.errors import CheckpointError, ProtocolError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.commit import Commit, Entry, Head, Share
from hivetrain.protocol.ledger import Ledger
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.orders import Order
from hivetrain.protocol.ranges import Ranges
from hivetrain.protocol.verdicts import Report
from hivetrain.storage.commit_log_format import Origin, read_entries, read_origin


class AuditError(CheckpointError):
    def __init__(self, step: int, fault: str) -> None:
        super().__init__(f"the audit failed at step {step}: {fault}")


class LogAudit:
    """Iterate over `entries` to audit the log. `ledger` and `head` are always as of the last entry yielded."""

    def __init__(self, file: BinaryIO, manifests: Sequence[Manifest], access_list: AccessList) -> None:
        """`manifests` starts with the run's current manifest, and the earlier ones follow."""
        self._file, self._manifest, self._access_list = file, manifests[0], access_list
        self._manifests = [each for each in manifests if each.genesis == self._manifest.genesis]
        self._name = Path(file.name).name
        try:
            self.origin, self._offset = read_origin(file)
            self._check_origin(self.origin)
        except ProtocolError as error:
            raise AuditError(0, f"the start of {self._name} is damaged ({error})") from None
        self.ledger, self.head = Ledger(self.origin.accounts), self.origin.head
        self.reports = 0
        # For each of the founder's orders: the first step made under it, and all the orders so far merged into one.
        self.orders: list[tuple[int, Order]] = []
        self._signed_orders: dict[int, Order] = {}
        # Kept apart from the ledger, whose starting positions may be ahead of the log's first commits.
        self._positions: dict[str, int] = {}
        self._used = Ranges()
        self._hashes = [self.head.hash]

    def _check_origin(self, origin: Origin) -> None:
        genesis = Head(step=0, hash=bytes.fromhex(self._manifest.genesis))
        is_later = origin.head.step and origin.head.hash != genesis.hash
        if not is_later and origin != Origin(head=genesis, accounts={}):
            raise ProtocolError("it is not this run's")

    def entries(self) -> Iterator[Entry]:
        # An unknown signer is excused if the founder signs a later commit, since a standby may lack an old manifest.
        unvouched: AuditError | None = None
        try:
            for entry, _ in read_entries(self._file, self.head, self._offset):
                is_founders = entry.signed.signer.peer_id == self._manifest.founder
                unvouched = None if is_founders else unvouched or self._doubt_about_signers(entry)
                self._check_credit(entry)
                self._check_orders(entry.commit)
                self.head = entry.head
                self._hashes.append(entry.head.hash)
                yield entry
        except ProtocolError as error:
            raise AuditError(self.head.step + 1, f"its commit in {self._name} is not sound ({error})") from None
        if unvouched:
            raise unvouched

    def _doubt_about_signers(self, entry: Entry) -> AuditError | None:
        signer = entry.signed.signer.peer_id
        if not any(self._may_have_led(signer, manifest) for manifest in self._manifests):
            return AuditError(entry.commit.step, f"its signer, {signer}, may not lead the run")
        for reporter in (signed.signer.peer_id for signed in entry.commit.reports):
            if not any(manifest.may_validate(reporter) for manifest in self._manifests):
                return AuditError(entry.commit.step, f"it has a report from {reporter}, which is not a validator")
        return None

    def _may_have_led(self, peer: str, manifest: Manifest) -> bool:
        is_known = peer in manifest.named_peers or self._access_list.name_of(peer) is not None
        return manifest.may_lead(peer) and (is_known or manifest.settings.admission in ("secret", "open"))

    def _check_orders(self, commit: Commit) -> None:
        for signed in commit.orders:
            order = signed.signer.open(Order, signed)
            if (signed.signer.peer_id, order.genesis) != (self._manifest.founder, self._manifest.genesis):
                raise ProtocolError("it has an order that is not the founder's for this run")
            if self._signed_orders.setdefault(order.serial, order) is order:
                self.orders.append((commit.step, Order.sum_of(self._signed_orders.values()) or order))
        # A log that starts in mid-run may lack orders that were in force then.
        if commit.order_count == len(self._signed_orders):
            scale = self._manifest.rate_scale_under(self.orders[-1][1] if self.orders else None)
            if commit.latest_rate_scale != scale:
                raise ProtocolError("its learning rate is not the one that the founder ordered")
        elif commit.order_count > len(self._signed_orders) and not self.origin.head.step:
            raise ProtocolError("it follows an order that is not in the log")

    def _repeats_samples(self, share: Share) -> bool:
        if share.dealt:
            before, self._used = len(self._used), self._used | Ranges(share.positions)
            return len(self._used) < before + share.claimed_samples
        before, self._positions[share.peer] = self._positions.get(share.peer, 0), share.positions[-1][1]
        return share.positions[0][0] < before

    def _check_credit(self, entry: Entry) -> None:
        commit, reports = entry.commit, [signed.signer.open(Report, signed) for signed in entry.commit.reports]
        for report in reports:
            place = report.step - self.origin.head.step
            if place >= len(self._hashes) or (place >= 0 and self._hashes[place] != report.commit_hash):
                raise ProtocolError(f"it has a report on a step {report.step} of another history")
        if self.ledger.ratings(reports) != commit.ratings:
            raise ProtocolError("its scores do not follow from the validators' reports")
        for share in commit.shares:
            if share.peer not in commit.contributors or share.samples > share.claimed_samples:
                raise ProtocolError(f"it credits {share.peer} with samples that it did not contribute")
            if self._repeats_samples(share):
                raise ProtocolError(f"it credits {share.peer} with samples a second time")
        if commit.data is not None:
            if not (used := Ranges(commit.data.used)).covers(self._used):
                raise ProtocolError("it leaves out samples that the run has used, which could then be dealt again")
            self._used = used
        self.ledger.add(commit)
        if commit.total_samples != self.ledger.samples:
            raise ProtocolError(
                f"it counts {commit.total_samples} samples, and the shares add up to {self.ledger.samples}"
            )
        self.reports += len(reports)
