"""Where a subnet's recent credit is read from: a commit log on this machine, or the run's leader."""

from hivetrain.errors import ProtocolError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.commit import Entry
from hivetrain.protocol.credit import RecentCredit
from hivetrain.protocol.messages import AccessListUpdate, Committed, Contact, GetAccessList, GetRecentCommits
from hivetrain.storage.commit_log import CommitLog
from hivetrain.swarm import Peer, first_to_answer
from hivetrain.transport.requests import ask


def caught_up(credit: RecentCredit | None, log: CommitLog, steps: int) -> RecentCredit:
    """Add the log's new commits to `credit`. After a rollback, it starts afresh."""
    if credit is None or credit.head is None or credit.head not in log:
        credit = RecentCredit(steps)
    for entry in log.entries_after(credit.head.step if credit.head else max(log.base.step, log.head.step - steps)):
        credit.add(entry)
    return credit


def download_credit(peer: Peer, earlier: RecentCredit | None = None) -> tuple[RecentCredit, AccessList]:
    """Ask the leader of the run that `peer` has found, for the commits that `earlier` lacks. Each is checked."""
    run = peer.run
    assert run is not None
    steps = run.manifest.settings.credit_steps
    known = earlier.head if earlier is not None and earlier.steps == steps else None

    async def access_list_from(leader: Contact) -> tuple[Contact, AccessList]:
        async with ask(peer.node, leader, GetAccessList()) as stream:
            return leader, run.access_list_of((await stream.expect(AccessListUpdate))[0].entries)

    async def download() -> tuple[RecentCredit, AccessList]:
        leader, access_list = await first_to_answer(run.leaders, access_list_from, peer.settings.join_timeout)
        credit, signer = RecentCredit(steps), run.manifest.founder
        async with ask(peer.node, leader, GetRecentCommits(known=known)) as stream:
            for _ in range(steps):
                if not isinstance(message := (await stream.answer())[0], Committed):
                    break
                entry, signer = Entry.open(message.commit), message.commit.signer.peer_id
                if earlier is not None and entry.head == known:
                    credit = earlier.copy()
                else:
                    credit.add(entry)
        # The last commit holds the hash of the others, which may be by standbys that the run no longer names.
        if not run.manifest.may_lead(signer):
            raise ProtocolError(f"the log ends in a commit by {signer}, which may not lead the run")
        return credit, access_list

    return peer.runtime.run(download())
