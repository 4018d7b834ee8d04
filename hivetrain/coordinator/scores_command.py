"""`hivetrain scores`: from a run's folder, whether or not it is running, or from its leader."""

import csv
import json
import logging
import sys

from hivetrain.config.admin import ScoresArguments
from hivetrain.coordinator.admin_client import ask_leader, introduce, stored_run, visitor
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.peer_scores import PeerScore, standings
from hivetrain.display import as_cell, table
from hivetrain.errors import CheckpointError, ConfigError, ProtocolError
from hivetrain.protocol.access_list import AccessEntries
from hivetrain.protocol.ledger import Ledger
from hivetrain.protocol.messages import AccessListUpdate, AccountsAt, GetAccessList, GetAccounts
from hivetrain.protocol.run import Run
from hivetrain.storage.commit_log_format import read_entries, read_origin
from hivetrain.storage.state_dir import StateDir
from hivetrain.transport.libp2p.key_file import read_identity

logger = logging.getLogger(__name__)

EXPORT_VERSION = 1


def run_scores(arguments: ScoresArguments) -> None:
    folder = RunFolder(arguments.output_dir, run_id="")
    run, totals, entries = _from_leader(arguments, folder) if arguments.initial_peers else _from_folder(folder)
    access_list = run.access_list_of(entries)
    was_validated = run.manifest.settings.is_validated or any(each.record for each in totals.accounts.values())
    weigh_by = arguments.weigh_by or ("verified" if was_validated else "samples")
    if weigh_by == "samples":
        logger.warning("The weights go by the samples that peers claim, which no validator has vouched for")
    rows = standings(totals.accounts, access_list, weigh_by)
    if arguments.format == "table":
        print(f"At step {totals.step}\n{table(_HEADINGS, [_cells(row) for row in rows])}")
    elif not any(row.weight for row in rows):
        raise ConfigError(
            f"no peer has earned a weight by {weigh_by} at step {totals.step}; try later, or see --weigh_by"
        )
    elif arguments.format == "json":
        head = {"version": EXPORT_VERSION, "run_id": run.manifest.settings.run_id, "step": totals.step}
        print(json.dumps(head | {"weigh_by": weigh_by, "peers": [row._asdict() for row in rows]}, indent=2))
    else:
        csv.writer(sys.stdout, lineterminator="\n").writerows([PeerScore._fields, *(map(as_cell, row) for row in rows)])


_HEADINGS = ("peer", "name", "score", "samples", "verified", "passed", "failed", "missed", "weight", "last rejection")


def _cells(row: PeerScore) -> list[str]:
    counts = (f"{count:,}" for count in (row.samples, row.verified, row.passed, row.failed, row.missed))
    score, note = "" if row.score is None else f"{row.score:.2f}", "banned: " * row.banned + row.reason
    return [row.peer, row.name or "", score, *counts, f"{row.weight:.4f}", note]


def _from_folder(folder: RunFolder) -> tuple[Run, AccountsAt, AccessEntries]:
    run, state = stored_run(folder), StateDir(folder.state_dir, create=False)
    run.manifest.require_rounds()
    try:
        with state.log_path.open("rb") as file:
            origin, offset = read_origin(file)
            ledger, step = Ledger(origin.accounts), origin.head.step
            for entry, _ in read_entries(file, origin.head, offset):
                ledger.add(entry.commit)
                step = entry.commit.step
    except (OSError, ProtocolError) as error:
        raise CheckpointError(
            f"cannot read all of {state.log_path} ({error}); `hivetrain audit` names the step"
        ) from None
    return run, AccountsAt(step=step, accounts=ledger.accounts), state.read_access_list()


def _from_leader(arguments: ScoresArguments, folder: RunFolder) -> tuple[Run, AccountsAt, AccessEntries]:
    with visitor(arguments.initial_peers) as peer:
        if peer.find_run(enters=False).settings.admission in ("listed", "invite"):
            introduce(peer, read_identity(arguments.identity_path or folder.identity_path))
        assert peer.run is not None
        peer.run.manifest.require_rounds()
        totals, access_list = (
            ask_leader(peer, GetAccounts(), AccountsAt),
            ask_leader(peer, GetAccessList(), AccessListUpdate),
        )
        return peer.run, totals, access_list.entries
