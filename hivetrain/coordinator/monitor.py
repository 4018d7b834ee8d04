"""`--monitor_only`: reports a run that this process does not lead, from the DHT's records alone."""

import contextlib
import logging
import time
from collections.abc import Sequence

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.aggregator import StepAggregator
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.reporter import Reporter
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.dashboard import Dashboard
from hivetrain.errors import NetworkError, ProtocolError
from hivetrain.protocol.messages import Amendment, Contact, GetRegister
from hivetrain.signals import DeferredStop
from hivetrain.swarm.peer import Peer
from hivetrain.swarm.requests import ask

logger = logging.getLogger(__name__)


def monitor_run(arguments: CoordinatorArguments, folder: RunFolder, dashboard: Dashboard) -> None:
    if arguments.hub_repo or arguments.repo_path:
        logger.warning("--monitor_only holds no model, so hub_repo and repo_path have no effect")
    with Peer(folder.at_same_address(arguments.peer_settings())) as peer:
        if arguments.invite or arguments.founder or peer.meets_a_run():
            peer.find_run(arguments.run_id)
        board = peer.open_metrics(arguments.run_id)
        folder.remember(peer.listen_maddrs)
        with Reporter(folder, arguments.run_id, peer.peer_id, arguments, dashboard) as reporter:
            aggregator = StepAggregator(reporter.resume())
            dashboard.watch()
            logger.info("Watching the run %r", arguments.run_id)
            had_records = True
            try:
                while arguments.max_steps is None or aggregator.last_step < arguments.max_steps:
                    _refresh_register(peer)
                    reading = board.read()
                    if had_records and not reading:
                        logger.info("No peer publishes metrics for this run now; if that lasts, check --run_id")
                    had_records = bool(reading)
                    with DeferredStop():
                        _report(reporter, aggregator.add(reading))
                    time.sleep(arguments.refresh_period)
            finally:
                _report(reporter, aggregator.flush())


def _report(reporter: Reporter, steps: list[StepMetrics]) -> None:
    for metrics in steps:
        reporter.report(metrics)


def _refresh_register(peer: Peer) -> None:
    """Members are told of each change, and a monitor has to ask."""

    async def refresh(leaders: Sequence[Contact]) -> None:
        for leader in leaders:
            with contextlib.suppress(NetworkError, ProtocolError):
                async with ask(peer.node, leader, GetRegister()) as stream:
                    return peer.gate.amend((await stream.expect(Amendment))[0].entries, overrule=True)

    if peer.run is not None and peer.gate.is_closed:
        peer.runtime.run(refresh([leader for leader in peer.run.leaders if peer.gate.admits(leader.peer)]))
