"""What one more peer would give to a run that is under way, and the traffic that it would cost."""

from typing import NamedTuple

from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.run import RunSettings
from hivetrain.display import duration
from hivetrain.doctor.findings import Finding, number, size
from hivetrain.plan.forecast import Round, Speed, Swarm, forecast_round
from hivetrain.protocol.manifest import Blueprint
from hivetrain.protocol.overview import Overview
from hivetrain.swarm import Link

_DAY = 86400
# What the leader takes a link to be, if nobody says.
_USUAL_LINK = Link(100.0, 100.0, 0.05)
# The run's own exchanges are only guessed at, so no more than this share of its step is put down to them.
_MOST_WAITING = 0.5


class Pace(NamedTuple):
    """The run's pace once this peer is in it."""

    seconds_per_step: float
    # This peer's speed and share of the work, or None if its speed is not known.
    samples_per_second: float | None = None
    share: float | None = None


class Outlook:
    def __init__(
        self,
        settings: RunSettings,
        blueprint: Blueprint,
        overview: Overview,
        arguments: DoctorArguments,
        measured: Link | None,
        speed: Speed | None,
        reduces: bool,
    ) -> None:
        self._settings, self._overview, self._arguments = settings, overview, arguments
        self._speed, self._reduces = speed, reduces
        self._link = _usable(measured, arguments)
        self._is_link_known = measured is not None or arguments.usable_bandwidth is not None
        self._shapes = [spec.shape for spec in blueprint.parameters if spec.trained]
        self._round = self._forecast(self._link)
        self._sent, self._received = self._bytes_a_step()
        self.pace = self._pace()

    def _forecast(self, link: Link, dense: bool = False) -> Round:
        peers = self._overview.peers
        others = [peer for peer in peers if peer.role == "trainer" and peer.state in ("training", "idle", "slow")]
        has_coordinator = any(peer.peer == self._overview.leader and peer.role != "trainer" for peer in peers)
        swarm = Swarm(
            len(others) + 1,
            *link,
            clients=sum(not peer.reachable for peer in others) + (not self._reduces),
            coordinator_mbps=max(link[:2]) if has_coordinator else None,
        )
        # The bytes do not depend on the speed.
        return forecast_round(self._settings, self._shapes, swarm, self._speed or Speed(1, 1.0), dense)

    def _bytes_a_step(self) -> tuple[float, float]:
        """Return the mean bytes sent and received in a step, counting any dense rounds."""
        usual = self._round.member if self._reduces else self._round.client
        if (interval := self._settings.dense_round_interval) is None:
            return usual
        dense = self._forecast(self._link, dense=True)
        sent, received = dense.member if self._reduces else dense.client
        return usual.sent + (sent - usual.sent) / interval, usual.received + (received - usual.received) / interval

    def _pace(self) -> Pace | None:
        overview, alike, speed = self._overview, self._round, self._speed
        step, rate = overview.seconds_per_step, overview.samples_per_second
        if not (overview.trainers and step and rate):
            peers = overview.trainers + 1
            return Pace(alike.seconds, alike.samples_per_second / peers, 1 / peers) if speed else None
        if speed is None:
            return Pace(step)
        # The run's pace includes its exchanges, and the trial's does not.
        others_link = Link(fast := max(self._link[:2]), fast, self._link.round_trip_seconds)
        computing = step - min(_waiting(self._forecast(others_link)), _MOST_WAITING * step)
        waiting, own = _waiting(alike), speed.batch_size / speed.batch_seconds
        others = rate * step / computing
        if (target := self._settings.target_batch_size) is not None:
            computing = min(computing, max(target, rate * step) / (others + own))
        return Pace(computing + waiting, own * computing / (computing + waiting), own / (own + others))

    def check_traffic(self) -> Finding:
        """Compare this link with the run's current pace. With no other trainer, any link will do."""
        text = f"a step sends {size(self._sent)} and receives {size(self._received)}"
        if not (self._is_link_known and self._overview.trainers and (step := self._overview.seconds_per_step)):
            return Finding("ok", text)
        up, down = (8 * count / step / 1e6 for count in (self._sent, self._received))
        text += f", which at the run's pace is {number(up)} Mbit/s up and {number(down)} down"
        if up <= self._link.upload_mbps and down <= self._link.download_mbps:
            return Finding("ok", text)
        cap = self._arguments.max_upload_mbps
        fix = "raise --max_upload_mbps" if cap and cap < up else "use a faster link"
        return Finding(
            "warn",
            f"{text}, more than this link gives, so this peer would slow the run or fall behind it; {fix}, "
            "or ask the organiser for larger steps or a strategy that sends less",
        )

    def summary(self) -> list[str]:
        if (pace := self.pace) is None:
            return ["The run has no pace yet and this machine was not timed, so there is no figure for a day."]
        return [self._contribution(pace), self._traffic(pace)]

    def _contribution(self, pace: Pace) -> str:
        if self._arguments.auxiliary:
            return "This machine would reduce and relay. Its traffic is a trainer's here, and grows with --bandwidth."
        if pace.samples_per_second is None or pace.share is None:
            run_rate = number(self._overview.samples_per_second or 0)
            return f"This machine was not timed. The run does {run_rate} samples/s without it."
        samples = round(pace.samples_per_second * _DAY)
        tokens = self._settings.tokens_in(samples)
        daily = f"{_roughly(samples)} samples" + (f" ({_roughly(tokens)} tokens)" if tokens else "")
        share = f"{number(100 * pace.share)}% of the run's work" if self._overview.trainers else "as its only trainer"
        return (
            f"This machine would contribute about {number(pace.samples_per_second)} samples/s, {share}: {daily} a day."
        )

    def _traffic(self, pace: Pace) -> str:
        up = min(self._sent / pace.seconds_per_step, self._link.upload_mbps * 1e6 / 8)
        down = min(self._received / pace.seconds_per_step, self._link.download_mbps * 1e6 / 8)
        text = f"It would send about {size(up * _DAY)} and receive {size(down * _DAY)} a day"
        stays = []
        if (last := self._overview.last_step) is not None:
            stays.append((max(0, last - self._overview.step) * pace.seconds_per_step, "until the run ends"))
        if self._arguments.max_hours:
            stays.append((3600 * self._arguments.max_hours, "of --max_hours"))
        if not stays:
            return f"{text}."
        seconds, until = min(stays)
        return f"{text}: {size((up + down) * seconds)} in all in the {duration(seconds)} {until}."


def _waiting(round_: Round) -> float:
    return round_.seconds * (1 - round_.computing)


def _usable(measured: Link | None, arguments: DoctorArguments) -> Link:
    stated = arguments.bandwidth
    link = measured or (_USUAL_LINK._replace(upload_mbps=stated, download_mbps=stated) if stated else _USUAL_LINK)
    return link._replace(
        upload_mbps=min(link.upload_mbps, arguments.usable_bandwidth or link.upload_mbps),
        download_mbps=min(link.download_mbps, stated or link.download_mbps),
    )


def _roughly(count: int) -> str:
    scale, word = next((each for each in ((1e9, " billion"), (1e6, " million")) if count >= each[0]), (1, ""))
    return f"{number(count / scale)}{word}"
