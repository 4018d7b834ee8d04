"""Where a subnet's recent credit is read from: a commit log on this machine, or the run's leader."""

from hivetrain.errors import ProtocolError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.commit import Entry
from hivetrain.protocol.credit import RecentCredit
from hivetrain.protocol.messages import AccessListUpdate, Committed, Contact, GetAccessList, GetRecentCommits
from hivetrain.storage.commit_log import CommitLog
from hivetrain.swarm import Peer, first_to_answer
from hivetrain.transport.requests import ask

_ANSWER_SECONDS = 300.0


def caught_up(credit: RecentCredit | None, log: CommitLog, steps: int) -> RecentCredit:
    """Add the log's new commits to `credit`. After a rollback, it starts afresh."""
    if credit is None or credit.head is None or credit.head not in log:
        credit = RecentCredit(steps)
    for entry in log.entries_after(credit.head.step if credit.head else max(log.base.step, log.head.step - steps)):
        credit.add(entry)
    return credit


def download_credit(peer: Peer) -> tuple[RecentCredit, AccessList]:
    """Ask the leader of the run that `peer` has found, and check who signed each commit and that none is missing."""
    run = peer.run
    assert run is not None

    async def download(leader: Contact) -> tuple[RecentCredit, AccessList]:
        async with ask(peer.node, leader, GetAccessList()) as stream:
            access_list = run.access_list_of((await stream.expect(AccessListUpdate))[0].entries)
        credit, signer = RecentCredit(run.manifest.settings.credit_steps), run.manifest.founder
        async with ask(peer.node, leader, GetRecentCommits()) as stream:
            while isinstance(message := (await stream.answer())[0], Committed):
                credit.add(Entry.open(message.commit))
                signer = message.commit.signer.peer_id
        # The last commit holds the hash of the others, which may be by standbys that the run no longer names.
        if not run.manifest.may_lead(signer):
            raise ProtocolError(f"the log ends in a commit by {signer}, which may not lead the run")
        return credit, access_list

    return peer.runtime.run(first_to_answer(run.leaders, download, _ANSWER_SECONDS))
