"""`hivetrain audit`: one pass over the log, with each kept update and checkpoint checked where it belongs."""

import math
import re
from pathlib import Path

from transformers.utils.logging import disable_progress_bar

from hivetrain.audit.log import AuditError, LogAudit
from hivetrain.audit.replaying import Replaying
from hivetrain.checkpoints.header import HEADER_FILE, Checkpoint, open_checkpoint
from hivetrain.checkpoints.progress import lineage_of, mean_loss
from hivetrain.config.admin import AuditArguments
from hivetrain.config.base import quote
from hivetrain.coordinator.admin_client import stored_run
from hivetrain.coordinator.folder import RunFolder
from hivetrain.display import table
from hivetrain.errors import CheckpointError, ConfigError, MismatchError
from hivetrain.hashing import hash_files
from hivetrain.protocol.commit import Entry, Update
from hivetrain.protocol.ledger import Account, Ledger
from hivetrain.protocol.orders import Order
from hivetrain.storage.state_dir import StateDir
from hivetrain.strategies import partition_for
from hivetrain.strategies.layout import part_sizes


def run_audit(arguments: AuditArguments) -> None:
    disable_progress_bar()
    print("\n".join(_Audit(arguments).run()))


class _Audit:
    def __init__(self, arguments: AuditArguments) -> None:
        self._folder = RunFolder(arguments.output_dir, run_id="")
        (run := stored_run(self._folder)).manifest.require_rounds()
        self._manifest, self._state = run.manifest, StateDir(self._folder.state_dir, create=False)
        if arguments.founder not in (None, run.manifest.founder):
            raise AuditError(0, f"the run was founded by {run.manifest.founder}, not {arguments.founder}")
        self._access_list = run.access_list_of(self._state.read_access_list())
        shapes = [spec.shape for spec in run.manifest.blueprint.parameters if spec.trained]
        buffers = run.manifest.blueprint.buffers
        self._cut = partition_for(run.manifest.settings, shapes, buffers), run.manifest.settings
        names = (re.fullmatch(r"step-([0-9]+)", path.name) for path in self._folder.checkpoints_dir.glob("*"))
        self._checkpoints = {int(name[1]): self._folder.checkpoints_dir / name[0] for name in names if name}
        self._updates = 0
        self._last_missing: int | None = None
        self._replayed: set[int] = set()
        self._losses: list[tuple[float | None, int]] = []
        self._notes: list[str] = []
        self._replaying: Replaying | None = None
        try:
            self._replaying = Replaying(run.manifest, self._folder, arguments.task)
        except (ConfigError, MismatchError) as error:
            self._notes.append(f"Nothing was replayed, because the model cannot be built: {error}")

    def run(self) -> list[str]:
        try:
            file = self._state.log_path.open("rb")
        except OSError as error:
            raise CheckpointError(f"cannot read {self._state.log_path} ({error.strerror}); restore it") from None
        with file:
            manifests = [self._manifest, *(run.manifest for run in self._state.earlier_runs)]
            log = LogAudit(file, manifests, self._access_list)
            self._start(log)
            for entry in log.entries():
                self._losses.append((entry.commit.loss, entry.commit.samples))
                update = self._read_update(entry)
                if self._replaying is not None:
                    self._replaying.apply(entry.commit, update)
                self._meet_checkpoint(log, entry.commit.term.rollbacks)
        if later := [step for step in self._checkpoints if step > log.head.step]:
            raise AuditError(
                log.head.step + 1, f"the log ends before it, and there is a checkpoint of step {min(later)}"
            )
        if log.head == log.origin.head and log.head.step:
            raise AuditError(log.head.step, "the log starts there and has no commit, so nothing in it is signed")
        _check_data(self._folder.files_dir)
        return self._summary(log)

    def _start(self, log: LogAudit) -> None:
        if log.head.step:
            for step in (step for step in sorted(self._checkpoints) if step < log.head.step):
                open_as_written(self._checkpoints[step], step)
            self._meet_checkpoint(log, rollbacks=None)
        elif self._replaying is not None and self._state.has_update(1):
            try:
                self._replaying.start_at_step_zero(log.head)
            except (CheckpointError, ConfigError, MismatchError) as error:
                self._notes.append(f"The first steps were not replayed: {error}")

    def _read_update(self, entry: Entry) -> Update | None:
        sizes, path = part_sizes(entry.commit, *self._cut), self._state.update_path(entry.commit.step)
        try:
            size = path.stat().st_size
        except FileNotFoundError:
            self._last_missing = entry.commit.step
            return None
        if size != sum(sizes) or (update := self._state.read_update(entry, sizes)) is None:
            raise AuditError(entry.commit.step, f"{path} is not the update that was committed")
        self._updates += 1
        return update

    def _meet_checkpoint(self, log: LogAudit, rollbacks: int | None) -> None:
        """`rollbacks` is None at the start of the log, whose checkpoint may be an earlier run's."""
        if (path := self._checkpoints.get(step := log.head.step)) is None:
            return
        checkpoint = open_as_written(path, step)
        progress = checkpoint.progress
        own = lineage_of(self._manifest), self._manifest.settings.run_id, rollbacks
        is_foreign = rollbacks is not None and (progress.lineage, progress.run_id, progress.rollbacks) != own
        if (progress.step, progress.commit_hash) != (step, log.head.hash.hex()) or is_foreign:
            raise AuditError(step, f"{path} is not of the history that the log holds")
        accounts = progress.accounts
        for peer in log.ledger.accounts.keys() | accounts.keys():
            stated, due = accounts.get(peer), log.ledger.account(peer)
            # The stated position may be further on, since rollbacks keep positions. A banned peer's name is left out.
            has_its_credit = stated is not None and (stated.samples, stated.record) == (due.samples, due.record)
            if stated is None or not has_its_credit or stated.position < due.position:
                raise AuditError(step, f"{path} does not give {peer} the credit that the log does")
        if rollbacks is not None and not self._is_a_recent_mean(progress.loss):
            raise AuditError(step, f"{path} does not state the loss that the log does")
        if self._replaying is not None:
            self._replay_to(checkpoint)

    def _is_a_recent_mean(self, stated: float | None) -> bool:
        """Whether `stated` is the mean loss of any number of the last steps, since the previous checkpoint may be
        gone.
        """
        loss_sum, total = 0.0, 0
        for back, (loss, samples) in enumerate(reversed(self._losses), 1):
            loss_sum, total = loss_sum + (loss or 0) * samples, total + samples * (loss is not None)
            is_near = not total if stated is None else total and math.isclose(loss_sum / total, stated, abs_tol=1e-12)
            if is_near and mean_loss(self._losses[-back:]) == stated:
                return True
        return False

    def _replay_to(self, checkpoint: Checkpoint) -> None:
        assert self._replaying is not None
        step = checkpoint.progress.step
        try:
            since = self._replaying.arrive_at(checkpoint)
        except MismatchError as error:
            if self._manifest.job:
                raise AuditError(step, str(error)) from None
            self._notes.append(f"Nothing was replayed, because only its own code can open the model: {error}")
            self._replaying = None
            return
        if since is None:
            lacking = f"the update of step {self._last_missing}" if self._last_missing else "the state before it"
            self._notes.append(f"Checkpoint {step} matches its hashes, and cannot be replayed without {lacking}")
        else:
            self._replayed.add(step)
            self._notes.append(f"Checkpoint {step} is what the updates since step {since} lead to")

    def _summary(self, log: LogAudit) -> list[str]:
        first, ranked = log.origin.head.step, sorted(log.ledger.accounts.items(), key=lambda each: -each[1].samples)
        before = Ledger(log.origin.accounts)
        # Count only the credit that signed commits show, and none that the log started with.
        counts = ((peer, _credit(each), _credit(before.account(peer))) for peer, each in ranked)
        rows = [(peer, *(f"{new - old:,}" for new, old in zip(*both, strict=True))) for peer, *both in counts]
        limits = [f"; it covers nothing up to step {first}, whose credit is left out"] * bool(first)
        if self._checkpoints and max(self._checkpoints) not in self._replayed:
            limits.append("; the newest checkpoint's weights were not replayed")
        return [
            f"Founder: {self._manifest.founder}",
            f"{log.head.step - first:,} commits and {log.reports:,} reports are signed, and each follows the last",
            f"{self._updates:,} kept updates match their commits",
            *_describe_orders(log.orders),
            *self._notes,
            table(("peer", "samples", "verified"), rows),
            f"The audit passed, up to step {log.head.step} with hash {log.head.hash.hex()}{''.join(limits)}",
        ]


def _describe_orders(orders: list[tuple[int, Order]]) -> list[str]:
    pairs = zip(orders, [None, *(order for _, order in orders)], strict=False)
    return [f"The founder ordered, from step {step}: {order.changes_from(earlier)}" for (step, order), earlier in pairs]


def _credit(account: Account) -> tuple[int, int]:
    return account.samples, account.record.verified if account.record else 0


def _check_data(folder: Path) -> None:
    """Check each file against the hash in its name. `made-from-` notes are named for their sources, and are skipped."""
    for path in sorted(folder.glob("*")):
        named = re.search(r"(?:^|-)([0-9a-f]{32,64})(?:\.|$)", path.name)
        if named and not path.name.startswith("made-from-") and not hash_files(path).startswith(named[1]):
            raise AuditError(0, f"{path} does not match the hash in its name")


def open_as_written(path: Path, step: int) -> Checkpoint:
    try:
        checkpoint = open_checkpoint(path)
    except CheckpointError as error:
        raise AuditError(step, str(error)) from None
    found = {each.relative_to(path).as_posix() for each in path.rglob("[!.]*") if each.is_file()}
    if extra := found - set(checkpoint.file_names):
        raise AuditError(step, f"{path} holds {quote(min(extra))}, which its header does not list")
    # Nothing signs the header, so a byte that changes no value would otherwise pass.
    header = checkpoint.header
    is_as_laid_out = (path / HEADER_FILE).read_bytes() == f"{header.model_dump_json(indent=2)}\n".encode()
    if not is_as_laid_out or header.progress_checksum not in ("", header.progress.checksum):
        raise AuditError(step, f"{path / HEADER_FILE} is not as it was written")
    return checkpoint
