"""Both ends of asking the leader how the run is going."""

import contextlib
import math

from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol import timing
from hivetrain.protocol.commit import Commit
from hivetrain.protocol.dataset import DataProgress
from hivetrain.protocol.leader.leader import Leader
from hivetrain.protocol.leader.member_table import MemberState
from hivetrain.protocol.ledger import Account
from hivetrain.protocol.messages import Contact
from hivetrain.protocol.overview import MAX_LISTED_PEERS, GetOverview, Overview, PeerRole, PeerState, PeerView, Phase
from hivetrain.protocol.pace import Pace
from hivetrain.protocol.speeds import Speeds
from hivetrain.protocol.wire import encode_message, printable
from hivetrain.swarm.history import History
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.run_state import RunState
from hivetrain.transport.interface import Transport
from hivetrain.transport.requests import ask
from hivetrain.transport.stream import Stream

# An answer is cached this long for each peer in it, since anyone may ask and building it blocks the event loop.
_SECONDS_REUSED_A_PEER = 0.002


class StatusService:
    """Answers requests for an overview during one term. Runs on the event loop."""

    def __init__(self, peer: Peer, run: RunState, history: History, leader: Leader) -> None:
        self._node, self._runtime, self._access = peer.node, peer.runtime, peer.access
        self._run, self._history, self._log = run, history, history.log
        self._peer, self._leader = peer, leader
        # The time left is estimated over a longer period than the speeds, so that it does not jump around.
        self._pace, self._speeds = Pace(), Speeds()
        log = self._log
        self._last = log.entry_at(log.head.step).commit if log.head != log.base else None
        self._answer, self._answer_expires = b"", 0.0

    def committed(self, commit: Commit) -> None:
        self._last = commit
        self._pace.count(commit)
        self._speeds.count(commit, (member.contact.peer for member in self._leader.member_table.trainers()))

    async def answer(self, stream: Stream, request: GetOverview) -> None:
        if (refusal := self._access.refusal_to_show(stream.peer, request)) is not None:
            return stream.send(refusal)
        if (now := self._runtime.now()) >= self._answer_expires:
            overview = self.overview()
            self._answer = encode_message(overview)
            self._answer_expires = now + _SECONDS_REUSED_A_PEER * len(overview.peers)
        stream.send(self._answer)

    def overview(self) -> Overview:
        leader, pace, last = self._leader, self._pace, self._last
        settings, now, samples = self._run.settings, self._runtime.now(), self._log.ledger.samples
        progress = last.outcome.progress(settings) if last else self._history.data_progress()
        steps_left, window, dataset = self._steps_left(progress), leader.windows.rest(now), self._run.manifest.dataset
        peers, step_seconds = self._peers(now), self._speeds.seconds_per_step
        return Overview(
            run_id=settings.run_id,
            strategy=settings.strategy,
            compression=settings.codec_name,
            parameters=self._run.manifest.blueprint.trained_values,
            leader=self._node.peer_id,
            term=self._run.election.term,
            phase=self.phase,
            step=leader.head.step,
            last_step=None if steps_left is None else leader.head.step + steps_left,
            total_samples=samples,
            total_tokens=progress.tokens if settings.tokens_per_sample else None,
            data=printable(dataset.describe())[:2000] if dataset else "",
            epoch=settings.epoch_at(progress.samples),
            round_samples=min(leader.samples_toward_the_step(now), 2**61),
            target_batch_size=settings.target_batch_size,
            window_seconds=settings.window_seconds,
            window_left=window.seconds if window else None,
            min_peers=settings.min_peers,
            netuid=settings.netuid,
            loss=last.loss if last else None,
            learning_rate=last.learning_rate if last else None,
            samples_per_second=step_seconds and sum(view.samples_per_second for view in peers),
            seconds_per_step=step_seconds,
            seconds_left=None if steps_left is None else pace.seconds_per_step and steps_left * pace.seconds_per_step,
            order=self._run.order,
            peers=peers,
        )

    @property
    def phase(self) -> Phase:
        leader = self._leader
        if leader.finished:
            return "finished"
        if leader.has_open_round:
            return "exchanging"
        return "paused" if leader.halted else "computing" if leader.has_trainers else "waiting"

    def _steps_left(self, progress: DataProgress) -> int | None:
        pace, settings = self._pace, self._run.settings
        left = math.inf if self._run.last_step is None else self._run.last_step - self._leader.head.step
        step_samples = (pace.samples_per_second or 0) * (pace.seconds_per_step or 0) or settings.target_batch_size
        if settings.max_tokens and settings.tokens_per_sample and step_samples and self._run.token_end is None:
            # The run's samples so far tell how much of each is padding.
            samples = self._log.ledger.samples
            sample_tokens = progress.tokens / samples if progress.tokens and samples else settings.tokens_per_sample
            left = min(left, math.ceil((settings.max_tokens - progress.tokens) / sample_tokens / step_samples))
        if settings.max_samples and step_samples and self._run.token_end is None:
            left = min(left, math.ceil((settings.max_samples - progress.samples) / step_samples))
        return None if left == math.inf else max(0, int(left))

    def _peers(self, now: float) -> tuple[PeerView, ...]:
        member_table, ledger, access_list = (
            self._leader.member_table,
            self._log.ledger,
            self._access.access_list,
        )
        gone = (ledger.accounts.keys() | access_list.banned_peers()) - member_table.members.keys()
        listed = [*member_table.members, *sorted(gone, key=lambda peer: -ledger.account(peer).samples)][
            :MAX_LISTED_PEERS
        ]
        backed_off = set(member_table.backed_off(now))
        views = (self._view(peer, ledger.account(peer), peer in backed_off, now) for peer in listed)
        return tuple(sorted(views, key=lambda view: (-view.samples, view.peer)))

    def _view(self, peer: str, account: Account, is_backed_off: bool, now: float) -> PeerView:
        access_list, member_table, record = (
            self._access.access_list,
            self._leader.member_table,
            account.record,
        )
        member, why_banned = member_table.last_state(peer), access_list.why_barred(peer)
        state: PeerState = "banned" if why_banned is not None else "left"
        if member is not None and peer in member_table.members and why_banned is None:
            state = self._state_of(member, is_backed_off, now)
        is_checked = record is not None or self._run.settings.is_validated
        is_leader = peer == self._node.peer_id
        # A pause leaves the speeds as they were, since they tell a newcomer what to expect of the run.
        has_speed = state in ("training", "slow") or (state == "idle" and self._leader.halted)
        return PeerView(
            peer=peer,
            name=printable((member.hello.name if member else account.name) or access_list.name_of(peer) or ""),
            role=self._role_of(member) if member else "trainer",
            state=state,
            samples=account.samples,
            verified=(record.verified if record else 0) if is_checked else None,
            score=record.score if record else None,
            samples_per_second=self._speeds.speed_of(peer) if has_speed else 0.0,
            last_seen=0.0 if is_leader else max(0.0, now - member.last_heard) if member else None,
            reachable=member is not None and member.contact.is_direct,
            bandwidth=member.hello.bandwidth if member else None,
            reason=printable(why_banned or (record.reason if record else "")),
            hotkey=(hotkey := access_list.hotkeys.hotkey_of(peer)),
            uid=access_list.hotkeys.uid_of(peer),
            weight=None if hotkey is None else self._peer.subnet_weights.get(peer, 0.0),
        )

    def _role_of(self, member: MemberState) -> PeerRole:
        manifest, peer = self._run.manifest, member.contact.peer
        if member.hello.trains or member.hello.auxiliary:
            return "trainer" if member.hello.trains else "auxiliary"
        return "validator" if manifest.may_validate(peer) and not manifest.is_coordinator(peer) else "coordinator"

    def _state_of(self, member: MemberState, is_backed_off: bool, now: float) -> PeerState:
        if not (member.in_sync and member.hello.trains):
            return "serving" if member.in_sync else "joining"
        time_limit = max(timing.SILENCE_SECONDS, 2 * (self._pace.seconds_per_step or 0))
        is_idle = self._leader.halted or now - member.last_worked > time_limit
        return "slow" if is_backed_off else "idle" if is_idle else "training"


async def ask_leader_for_overview(node: Transport, leader: Contact) -> Overview | None:
    """Ask the leader for an overview, as a member. Returns None if the leader does not answer."""
    with contextlib.suppress(NetworkError, ProtocolError):
        async with ask(node, leader, GetOverview(), timing.POLL_SECONDS) as stream:
            return (await stream.expect(Overview, seconds=timing.GRACE_SECONDS))[0]
    return None
