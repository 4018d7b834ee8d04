"""What one peer knows of its run right now: the settings, the organiser's orders, who leads, and where it ends."""

import dataclasses
import logging
from collections.abc import Callable, Iterable

from hivetrain.config.run import RunSettings
from hivetrain.errors import AdmissionError, MismatchError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.commit import Commit, Term
from hivetrain.protocol.election import Election
from hivetrain.protocol.limits import MAX_STANDBYS
from hivetrain.protocol.manifest import Manifest
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.orders import Order
from hivetrain.protocol.run import Run
from hivetrain.protocol.signing import Signed
from hivetrain.protocol.wire import printable
from hivetrain.swarm.peer.peer import Peer
from hivetrain.transport.runtime import Tasks

logger = logging.getLogger(__name__)

NEW_RUN = "the leader has founded a new run; start this peer again to join it"


class RunState:
    """Every peer in a run has one, with or without a replica. Change it on the event loop only."""

    def __init__(self, peer: Peer, run: Run, term: Term, on_error: Callable[[BaseException], None]) -> None:
        self.description = run
        # A restarted founder's previous manifest. It accepts that manifest's standbys until it leads again.
        self.former: Manifest | None = None
        # The step at which `max_tokens` or `num_train_epochs` ends the run, once a commit has shown it.
        self.token_end: int | None = None
        # An order whose `max_steps` has already passed ends the run here instead, so that all replicas stop together.
        self.earliest_end = 0
        # Background tasks that are cancelled when the peer leaves the run.
        self.tasks = Tasks(on_error)
        self._peer, self._on_error = peer, on_error
        self._steered: tuple[Manifest, Order, Manifest] | None = None
        self._announced: Order | None = None
        founder = Contact(peer=run.manifest.founder, addresses=())
        self.election = Election(peer.peer_id, founder, self.may_lead, term)
        self.election.remember(reversed(run.leaders))
        peer.access.listeners += [self._enforce_bans, self._announce_order]
        self._announce_order(AccessEntries())

    def _announce_order(self, news: AccessEntries) -> None:
        if (order := self.order) is not None and (changes := order.changes_from(self._announced)):
            logger.info("By the organiser's order: %s", changes)
        self._announced = order

    def _enforce_bans(self, news: AccessEntries) -> None:
        """Close the open streams of peers that have just been put out."""
        access = self._peer.access
        for peer in sorted(access.access_list.peers_affected_by(news)):
            if (objection := access.objection(peer)) is None:
                continue
            if peer == self._peer.peer_id:
                self._on_error(AdmissionError(printable(objection.reason)))
            for stream in self._peer.node.streams_from(peer):
                # Close on the event loop's next turn, after the leader has told the peer why.
                self._peer.runtime.loop.call_soon(stream.close)

    @property
    def manifest(self) -> Manifest:
        """The signed manifest, with the settings that the founder's order has changed."""
        signed, order = self.description.manifest, self.order
        if order is None:
            return signed
        if (known := self._steered) is None or known[0] is not signed or known[1] is not order:
            steered = signed.model_copy(update={"settings": order.applied_to(signed.settings)})
            known = self._steered = signed, order, steered
        return known[2]

    @property
    def settings(self) -> RunSettings:
        return self.manifest.settings

    @property
    def order(self) -> Order | None:
        return self._peer.access.access_list.order

    @property
    def is_paused(self) -> bool:
        return self.order is not None and self.order.paused

    @property
    def leads(self) -> bool:
        return self.election.role == "leading"

    @property
    def leader(self) -> Contact:
        """The last leader that this peer knew."""
        return self.election.leader or self.description.leaders[0]

    def may_lead(self, peer: str) -> bool:
        is_standby = self.manifest.may_lead(peer) or (self.former is not None and self.former.may_lead(peer))
        return is_standby and self._peer.access.admits(peer)

    @property
    def last_step(self) -> int | None:
        ordered = max(self.order.max_steps, self.earliest_end) if self.order and self.order.max_steps else None
        return min(filter(None, (ordered or self.settings.max_steps, self.token_end)), default=None)

    def is_last(self, step: int) -> bool:
        return (last := self.last_step) is not None and step >= last

    def count_tokens(self, commit: Commit) -> None:
        """Set `token_end` once the run's data is spent. If rounds cover a slice each, allow one more, dense round."""
        settings = self.settings
        progress = commit.outcome.progress(settings)
        if self.token_end is None and settings.is_spent(progress.samples, progress.tokens):
            can_go_on = self.manifest.dataset is None or not settings.is_spent(progress.samples, tokens=0)
            self.token_end = commit.step + (settings.takes_turns and not commit.dense and can_go_on)

    def adopt(self, signed: Signed) -> None:
        """Take a newer manifest, since a restarted founder may have changed settings such as `max_steps`."""
        manifest = self.description.founder.open(Manifest, signed)
        if manifest.genesis != self.manifest.genesis:
            raise MismatchError(NEW_RUN)
        if manifest.revision > self.manifest.revision:
            self.description = dataclasses.replace(self.description, manifest=manifest, signed=signed)

    def share_contacts(self, members: Iterable[Contact] = ()) -> None:
        """Record the peers that this one knows, for joiners who ask and for its own next start."""
        election, leader = self.election, self.leader
        founder = [contact for contact in election.contacts if contact.peer == self.manifest.founder]
        leaders = {c.peer: c for c in (leader, *founder, *election.standby_list.standbys)} | {leader.peer: leader}
        self._peer.run = self.description = dataclasses.replace(
            self.description, leaders=tuple(leaders.values())[: 2 * MAX_STANDBYS]
        )
        self._peer.remember(
            [*members, *election.standby_list.others, *election.contacts, *reversed(self.description.leaders)]
        )
