"""Turns the leader's decisions into signed commits."""

import functools
import operator
import secrets

from hivetrain.protocol.commit import Commit, Entry, Outcome, OuterStep, Term
from hivetrain.protocol.leader import Decide
from hivetrain.protocol.wariness import believable
from hivetrain.protocol.wire import digest
from hivetrain.swarm.context import RunContext
from hivetrain.swarm.judging import Judging

# Fingerprints are as frequent as they can be while taking at most this share of the leader's time.
_FINGERPRINT_TIME_SHARE = 0.005


class Notary:
    def __init__(self, context: RunContext, term: Term, judging: Judging) -> None:
        self._judging = judging
        self._context = context
        self._term = term
        self._last_seeded = context.runtime.now()

    def commit(self, decision: Decide, alive_peers: int, alone: bool) -> Entry:
        """Sign the next commit. It is in the log before anyone hears of it."""
        context = self._context
        parent = context.log.head
        mask_bytes = (len(context.replica.trained) + 7) // 8
        masks = (int.from_bytes(statement.touched[:mask_bytes], "little") for statement in decision.statements)
        shares = believable([statement.share for statement in decision.statements], context.manifest.settings)
        reports, ratings = self._judging.take_reports()
        commit = Commit(
            parent=parent.hash,
            step=parent.step + 1,
            term=self._term,
            round=decision.round,
            contributors=decision.contributors,
            part_values=decision.part_values,
            dense=decision.dense,
            parts=decision.parts,
            shares=shares,
            statement_hashes=tuple(digest(statement.to_bytes()) for statement in decision.statements),
            touched=functools.reduce(operator.or_, masks).to_bytes(mask_bytes, "little"),
            alive_peers=alive_peers,
            groups=context.replica.schedule.options_after(parent.step, context.log.outcome_at),
            max_grad_norm=context.manifest.settings.max_grad_norm,
            leader_bytes_sent=context.take_bytes_sent(),
            total_samples=context.log.ledger.samples + sum(share.samples for share in shares),
            doubts=decision.doubts,
            reports=reports,
            ratings=ratings,
        )
        context.count_tokens(commit)
        if not alone:
            commit = commit.model_copy(update={"fingerprint_seed": self._seed_if_due(commit.step)})
        if context.manifest.settings.steps_locally:
            commit = commit.model_copy(update={"outer": self._outer_step(commit)})
        entry = Entry(commit, context.node.identity.sign(commit))
        context.log.append(entry)
        return entry

    def _outer_step(self, commit: Commit) -> OuterStep:
        context, settings = self._context, self._context.manifest.settings

        def outcome_at(step: int) -> Outcome:
            return commit.outcome if step == commit.step else context.log.outcome_at(step)

        learning_rate, momentum = settings.outer_step(settings.expected_steps)
        next_groups = context.replica.schedule.options_after(commit.step, outcome_at)
        return OuterStep(learning_rate=learning_rate, momentum=momentum, next_groups=next_groups)

    def _seed_if_due(self, step: int) -> bytes | None:
        context = self._context
        now = context.runtime.now()
        due = (now - self._last_seeded) * _FINGERPRINT_TIME_SHARE >= context.replica.fingerprint_seconds
        if not due and not context.is_last(step):
            return None
        self._last_seeded = now
        return secrets.token_bytes(32)
