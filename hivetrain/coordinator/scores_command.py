"""`hivetrain scores`: from a run's folder, whether or not it is running, or from its leader."""

import csv
import json
import logging
import sys
from typing import NamedTuple

from hivetrain.config.admin import ScoresArguments
from hivetrain.coordinator.admin_client import ask_leader, introduce, stored_run, visitor
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.peer_scores import PeerScore, standings, subnet_standings
from hivetrain.display import as_cell, table
from hivetrain.errors import CheckpointError, ConfigError, ProtocolError
from hivetrain.protocol.access_list import AccessList
from hivetrain.protocol.credit import RecentCredit
from hivetrain.protocol.ledger import Ledger
from hivetrain.protocol.messages import AccessListUpdate, AccountsAt, GetAccessList, GetAccounts
from hivetrain.protocol.run import Run
from hivetrain.storage.commit_log_format import read_entries, read_origin
from hivetrain.storage.state_dir import StateDir
from hivetrain.subnet.chain import read_subnet
from hivetrain.subnet.credit_sources import download_credit
from hivetrain.subnet.joining import published_run
from hivetrain.transport.libp2p.key_file import read_identity

logger = logging.getLogger(__name__)

EXPORT_VERSION = 1


class _Credit(NamedTuple):
    run: Run
    totals: AccountsAt
    access_list: AccessList
    # Only in a subnet.
    recent: RecentCredit | None


def run_scores(arguments: ScoresArguments) -> None:
    folder = RunFolder(arguments.output_dir, run_id="")
    is_remote = arguments.initial_peers or arguments.netuid
    run, totals, access_list, recent = _from_leader(arguments, folder) if is_remote else _from_folder(folder)
    was_validated = run.manifest.settings.is_validated or any(each.record for each in totals.accounts.values())
    weigh_by: str = arguments.weigh_by or ("verified" if was_validated else "samples")
    if weigh_by == "samples":
        logger.warning("The weights go by the samples that peers claim, which no validator has vouched for")
    if recent is None or arguments.weigh_by:
        rows = standings(totals.accounts, access_list, weigh_by)
    else:
        weigh_by, rows = "subnet", subnet_standings(totals.accounts, access_list, recent)
    hotkeys = access_list.hotkeys
    on_chain = {"uid": hotkeys.uid_of, "hotkey": hotkeys.hotkey_of} if recent is not None else {}
    peers = [row._asdict() | {name: of(row.peer) for name, of in on_chain.items()} for row in rows]
    if arguments.format == "table":
        cells = [
            [*("" if of(row.peer) is None else str(of(row.peer)) for of in on_chain.values()), *_cells(row)]
            for row in rows
        ]
        print(f"At step {totals.step}\n{table((*on_chain, *_HEADINGS), cells)}")
    elif not any(row.weight for row in rows):
        raise ConfigError(
            f"no peer has earned a weight by {weigh_by} at step {totals.step}; try later, or see --weigh_by"
        )
    elif arguments.format == "json":
        head = {"version": EXPORT_VERSION, "run_id": run.manifest.settings.run_id, "step": totals.step}
        print(json.dumps(head | {"weigh_by": weigh_by, "peers": peers}, indent=2))
    else:
        lines = [list(peers[0]), *(map(as_cell, each.values()) for each in peers)]
        csv.writer(sys.stdout, lineterminator="\n").writerows(lines)


_HEADINGS = ("peer", "name", "score", "samples", "verified", "passed", "failed", "missed", "weight", "last rejection")


def _cells(row: PeerScore) -> list[str]:
    counts = (f"{count:,}" for count in (row.samples, row.verified, row.passed, row.failed, row.missed))
    score, note = "" if row.score is None else f"{row.score:.2f}", "banned: " * row.banned + row.reason
    return [row.peer, row.name or "", score, *counts, f"{row.weight:.4f}", note]


def _from_folder(folder: RunFolder) -> _Credit:
    run, state = stored_run(folder), StateDir(folder.state_dir, create=False)
    recent = RecentCredit(run.manifest.settings.credit_steps)
    run.manifest.require_rounds()
    try:
        with state.log_path.open("rb") as file:
            origin, offset = read_origin(file)
            ledger, step = Ledger(origin.accounts), origin.head.step
            for entry, _ in read_entries(file, origin.head, offset):
                ledger.add(entry.commit)
                recent.add(entry)
                step = entry.commit.step
    except (OSError, ProtocolError) as error:
        raise CheckpointError(
            f"cannot read all of {state.log_path} ({error}); `hivetrain audit` names the step"
        ) from None
    totals, access_list = AccountsAt(step=step, accounts=ledger.accounts), run.access_list_of(state.read_access_list())
    return _Credit(run, totals, access_list, recent if run.manifest.settings.netuid else None)


def _from_leader(arguments: ScoresArguments, folder: RunFolder) -> _Credit:
    with visitor(arguments.initial_peers or published_run(read_subnet(arguments)).initial_peers) as peer:
        if peer.find_run(enters=False).settings.admission in ("listed", "invite"):
            introduce(peer, read_identity(arguments.identity_path or folder.identity_path))
        assert peer.run is not None
        peer.run.manifest.require_rounds()
        totals = ask_leader(peer, GetAccounts(), AccountsAt)
        if peer.run.manifest.settings.netuid is not None:
            recent, access_list = download_credit(peer)
            return _Credit(peer.run, totals, access_list, recent)
        entries = ask_leader(peer, GetAccessList(), AccessListUpdate).entries
        return _Credit(peer.run, totals, peer.run.access_list_of(entries), None)
