"""`--monitor_only`: reports a run that this process does not lead, from the DHT's records alone."""

import logging
import time

from hivetrain.config.arguments import CoordinatorArguments
from hivetrain.coordinator.aggregator import StepAggregator
from hivetrain.coordinator.folder import RunFolder
from hivetrain.coordinator.reporter import Reporter
from hivetrain.coordinator.step_metrics import StepMetrics
from hivetrain.dashboard import Dashboard
from hivetrain.signals import DeferredStop
from hivetrain.swarm import Peer, refresh_access_list

logger = logging.getLogger(__name__)


def monitor_run(arguments: CoordinatorArguments, folder: RunFolder, dashboard: Dashboard) -> None:
    if arguments.hub_repo or arguments.repo_path:
        logger.warning("--monitor_only holds no model, so hub_repo and repo_path have no effect")
    with Peer(folder.at_same_address(arguments.peer_settings())) as peer:
        if arguments.invite or arguments.founder or peer.meets_a_run():
            peer.find_run(arguments.run_id)
        dht_metrics = peer.open_metrics(arguments.run_id)
        folder.remember(peer.listen_maddrs)
        with Reporter(folder, arguments.run_id, peer.peer_id, arguments, dashboard) as reporter:
            aggregator = StepAggregator(reporter.resume())
            dashboard.watch()
            logger.info("Watching the run %r", arguments.run_id)
            had_records = True
            try:
                while arguments.max_steps is None or aggregator.last_step < arguments.max_steps:
                    if peer.access.is_closed:
                        peer.runtime.run(refresh_access_list(peer.node, peer.access, peer.run))
                    reading = dht_metrics.read()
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
