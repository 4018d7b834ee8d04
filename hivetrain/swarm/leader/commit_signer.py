"""Turns the leader's decisions into signed commits."""

import functools
import operator
from collections.abc import Iterable

from hivetrain.config.run import RunSettings
from hivetrain.protocol.commit import Commit, Entry, Outcome, OuterStep, Share, Term
from hivetrain.protocol.leader.actions import Decide
from hivetrain.protocol.leader.member_table import MemberTable
from hivetrain.protocol.leader.trust_policy import believable
from hivetrain.protocol.pace import Stopwatch
from hivetrain.protocol.wire import digest, printable
from hivetrain.swarm.history import History
from hivetrain.swarm.leader.validation import Validation
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState

# Fingerprints are as frequent as they can be while taking at most this share of the leader's time.
_FINGERPRINT_TIME_SHARE = 0.005


class CommitSigner:
    def __init__(
        self, peer: Peer, run: RunState, history: History, term: Term, validation: Validation, member_table: MemberTable
    ) -> None:
        self._node, self._runtime, self._access = peer.node, peer.runtime, peer.access
        self._run, self._history, self._log = run, history, history.log
        self._replica = history.replica
        self.stopwatch = Stopwatch(self._runtime.now())
        self._member_table = member_table
        self._validation = validation
        self._term = term
        self._last_seeded = self._runtime.now()
        log = self._log
        self._last = log.entry_at(log.head.step).commit if log.head != log.base else None
        self._tokens = self._history.data_progress().tokens
        # The orders that the open round was planned under, separately and merged.
        self._orders, self._order = self._access.access_list.orders, self._run.order
        # If the last commit's count of orders is right, assume that the log has them all. Otherwise log them all again.
        is_logged = self._last is not None and self._last.order_count == len(self._orders)
        self._logged = set(self._orders) if is_logged else set()

    def round_opened(self) -> None:
        self._orders, self._order = self._access.access_list.orders, self._run.order
        self.stopwatch.planned(self._runtime.now())

    def commit(self, decision: Decide, alone: bool) -> Entry:
        """Sign the next commit. It is in the log before anyone hears of it."""
        parent = self._log.head
        mask_bytes = (len(self._replica.trained) + 7) // 8
        masks = (int.from_bytes(statement.touched[:mask_bytes], "little") for statement in decision.statements)
        last = self._last
        shares = believable([statement.share for statement in decision.statements], self._settings_for_counts())
        reports, ratings = self._validation.take_reports()
        self._tokens += sum(share.tokens(self._run.settings) for share in shares)
        commit = Commit(
            parent=parent.hash,
            step=parent.step + 1,
            term=self._term,
            round=decision.round,
            contributors=decision.contributors,
            part_values=decision.part_values,
            dense=decision.dense,
            buffers=decision.buffers,
            flush=decision.flush,
            parts=decision.parts,
            shares=shares,
            statement_hashes=tuple(digest(statement.to_bytes()) for statement in decision.statements),
            touched=functools.reduce(operator.or_, masks).to_bytes(mask_bytes, "little"),
            alive_peers=len(self._member_table.trainers()),
            groups=self._replica.schedule.options_after(parent.step, self._log.outcome_at),
            max_grad_norm=self._run.settings.max_grad_norm,
            portable=True,
            leader_bytes_sent=self._node.traffic.take_sent(),
            total_samples=self._log.ledger.samples + sum(share.samples for share in shares),
            data=decision.data and decision.data.model_copy(update={"tokens": self._tokens}),
            doubts=decision.doubts,
            reports=reports,
            ratings=ratings,
            orders=tuple(signed for serial, signed in self._orders.items() if serial not in self._logged),
            order_count=len(self._orders),
            # Local steps have been taken already, at the rate that the last commit gave.
            rate_scale=last.latest_rate_scale
            if last and last.outer
            else self._run.manifest.rate_scale_under(self._order),
            names=self._new_names(shares),
            time=max(0, int(self._runtime.wall_time())),
            times=self.stopwatch.lap(self._runtime.now()),
        )
        self._run.count_tokens(commit)
        if not alone:
            commit = commit.model_copy(update={"fingerprint_seed": self._seed_if_due(commit.step)})
        if self._run.settings.steps_locally:
            commit = commit.model_copy(update={"outer": self._outer_step(commit)})
        entry = Entry(commit, self._node.identity.sign(commit))
        self._log.append(entry)
        self._last, self._logged = commit, set(self._orders)
        return entry

    def _settings_for_counts(self) -> RunSettings:
        """Return settings with the largest target ever ordered, so that work toward an earlier target is believed."""
        settings, access_list = self._run.description.manifest.settings, self._access.access_list
        if settings.target_batch_size is None or access_list.largest_ordered_target <= settings.target_batch_size:
            return settings
        return settings.model_copy(update={"target_batch_size": access_list.largest_ordered_target})

    def _new_names(self, shares: Iterable[Share]) -> dict[str, str]:
        members = filter(None, (self._member_table.last_state(share.peer) for share in shares))
        names = {member.contact.peer: printable(member.hello.name) for member in members}
        return {peer: name for peer, name in names.items() if name != self._log.ledger.account(peer).name}

    def _outer_step(self, commit: Commit) -> OuterStep:
        settings, inner = self._run.settings, self._run.manifest.blueprint.optimizer

        def outcome_at(step: int) -> Outcome:
            return commit.outcome if step == commit.step else self._log.outcome_at(step)

        samples = [share.samples for share in commit.shares]
        if commit.flush:
            # A whole step of momentum would overshoot its short round.
            learning_rate, momentum = settings.flush_rate(samples, commit.dense), 0.0
        else:
            learning_rate, momentum = settings.outer_step(settings.expected_steps, inner, samples)
        next_groups = self._replica.schedule.options_after(commit.step, outcome_at)
        scale = self._run.manifest.rate_scale_under(self._order)
        return OuterStep(learning_rate=learning_rate, momentum=momentum, next_groups=next_groups, next_rate_scale=scale)

    def _seed_if_due(self, step: int) -> bytes | None:
        now = self._runtime.now()
        due = (now - self._last_seeded) * _FINGERPRINT_TIME_SHARE >= self._replica.fingerprint_seconds
        if not due and not self._run.is_last(step):
            return None
        self._last_seeded = now
        return self._runtime.random.randbytes(32)
