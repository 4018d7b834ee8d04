"""The checks that talk to a run, as the peer that the trainer will be. None of them joins it."""

from hivetrain.config.base import quote
from hivetrain.config.doctor import DoctorArguments
from hivetrain.coordinator.admin_client import ask_leader
from hivetrain.doctor.findings import Finding, number
from hivetrain.errors import AdmissionError, ConfigError, NetworkError, ProtocolError
from hivetrain.protocol.access_list import not_linked
from hivetrain.protocol.invitations import Token
from hivetrain.protocol.overview import GetOverview, Overview
from hivetrain.protocol.run import Run
from hivetrain.swarm import CLOCK_SECONDS, Link, Peer, ask_for_dial_back, enter, measure_link, require_pinned
from hivetrain.transport.libp2p.daemon import is_loopback

_PEERS_PROBED = 3
_FORWARD = "open or forward a port, and give it in --host_maddrs /ip4/0.0.0.0/tcp/PORT"


class Visit:
    """The checks against a live run. Each stores what it learns here, for the later ones."""

    def __init__(self, peer: Peer, arguments: DoctorArguments) -> None:
        """Finds the run."""
        self.peer, self._arguments = peer, arguments
        peer.find_run(arguments.run_id, enters=False)
        assert peer.run is not None
        self.run: Run = peer.run
        self.is_admitted = not self.run.objection
        self.reduces = not arguments.client_mode
        self.overview: Overview | None = None
        self.link: Link | None = None

    def check_run(self) -> Finding:
        settings, values = self.run.manifest.settings, self.run.manifest.blueprint.trained_values
        return Finding("ok", f"{quote(settings.run_id)} trains {values:,} parameters by {settings.strategy}")

    def check_admission(self, may_enrol: bool) -> Finding:
        """An invitation binds to the first key that uses it, so set `may_enrol` only if this is the trainer's key."""
        peer, run, invite = self.peer, self.run, self._arguments.invite
        token = Token.read(invite.get_secret_value()) if invite else None
        require_pinned(run.manifest, None, token)
        if self.is_admitted:
            is_open = run.manifest.settings.admission == "open"
            return Finding("ok", "the run is open" if is_open else f"the run admits this peer, {peer.peer_id}")
        is_miner = self._arguments.netuid is not None and self._arguments.netuid == run.manifest.settings.netuid
        if is_miner and run.objection == not_linked(self._arguments.netuid):
            self.overview = ask_leader(peer, GetOverview(), Overview)
            return Finding(
                "warn",
                "doctor does not enter the run, since that would put out the hotkey's running miner; "
                "for the other checks, run it again after the trainer has joined once",
            )
        if token is None or run.manifest.settings.admission != "invite":
            raise AdmissionError(run.objection)
        if may_enrol:
            peer.runtime.run(enter(peer.node, peer.access, run, token))
            self.is_admitted = True
            return Finding("ok", f"the invitation now belongs to {peer.settings.identity_path}; train with that key")
        try:
            self.overview = ask_leader(peer, GetOverview(claim=token.claim(peer.peer_id)), Overview)
        except ConfigError:
            raise AdmissionError("the invitation is unknown, expired or revoked; ask for a new one") from None
        return Finding(
            "warn",
            "the invitation is valid, and doctor has not used it; for the other checks, add the --output_dir that "
            "the trainer will have, which binds it to that folder unless another has it already",
        )

    def check_progress(self) -> Finding:
        overview = self.overview = self.overview or ask_leader(self.peer, GetOverview(), Overview)
        if overview.phase == "finished":
            return Finding("FAIL", f"the run has ended, at step {overview.step:,}; ask its organiser for another")
        step = f"step {overview.step:,}" + (f" of {overview.last_step:,}" if overview.last_step else "")
        text = f"{step}, with {overview.trainers:,} trainer{'s' * (overview.trainers != 1)}"
        if overview.phase == "paused":
            return Finding("warn", f"{text}, and paused; a trainer waits until the organiser resumes it")
        return Finding("ok", text)

    def check_clock(self) -> Finding:
        if (offset := self.run.clock_offset) is None:
            return Finding("skip", "the run does not tell its time")
        if abs(offset) <= CLOCK_SECONDS:
            return Finding("ok", f"within {int(abs(offset)) + 1} s of the run's")
        return Finding(
            "warn",
            f"{abs(offset):,.0f} s {'ahead of' if offset > 0 else 'behind'} the run's, so this peer's metrics may be "
            "dropped; turn on time synchronisation: timedatectl set-ntp true",
        )

    def check_reachability(self) -> Finding:
        node, contacts = self.peer.node, [self.run.leaders[0], *self.peer.known_peers()]
        if self._arguments.client_mode:
            return Finding("ok", "in client mode, which needs no open port")
        if node.settings.client_mode:
            return Finding("skip", "the daemon could not listen")
        if (answer := self.peer.runtime.run(ask_for_dial_back(self.peer.libp2p, contacts))) is None:
            if all(map(is_loopback, node.contact.addresses)) and all(map(is_loopback, contacts[0].addresses)):
                return Finding("ok", "this peer and the run are both on loopback")
            return Finding("warn", "no peer of the run could try to dial this one; try again")
        if answer.address is not None:
            return Finding("ok", f"the run dialled this peer at {answer.address}")
        self.reduces = False
        if self._arguments.auxiliary:
            return Finding("FAIL", f"nobody can dial this peer, and an auxiliary one must be reachable; {_FORWARD}")
        return Finding("warn", f"nobody can dial this peer, so it trains and does not reduce; to do both, {_FORWARD}")

    def check_bandwidth(self) -> Finding:
        link = self.link = self._measure()
        text = (
            f"{number(link.upload_mbps)} Mbit/s up, {number(link.download_mbps)} down, "
            f"{number(1000 * link.round_trip_seconds)} ms there and back"
        )
        stated, slower = self._arguments.usable_bandwidth, min(link.upload_mbps, link.download_mbps)
        if self.reduces and stated and stated > 2 * slower:
            return Finding("warn", f"{text}, far below the stated {stated:g}; pass --bandwidth {max(1, round(slower))}")
        return Finding("ok", text + " (under --max_upload_mbps)" * bool(self._arguments.max_upload_mbps))

    def _measure(self) -> Link:
        failures = []
        for contact in self.peer.known_peers()[:_PEERS_PROBED]:
            try:
                return self.peer.runtime.run(measure_link(self.peer.node, contact))
            except (NetworkError, ProtocolError) as error:
                failures.append(error)
        raise NetworkError(f"the run's peer did not let the link be measured: {failures[0]}")
