"""Takes part in a run: drives the state machines of `protocol` over a transport.

The rest of the package imports only from here. It opens a `Peer`, passes that to `found_run` or `join_run`, and works
with the `Manager` that they return. The other names are for peers that take part in some other way.
"""

from hivetrain.swarm.accumulator import piece_sizes
from hivetrain.swarm.allreduce.retained_inputs import (
    FEWEST_ROUNDS_KEPT,
    RetainedPart,
    download_retained_inputs,
    is_signed,
)
from hivetrain.swarm.auxiliary import Auxiliary
from hivetrain.swarm.bootstrap import found_run, join_run
from hivetrain.swarm.buckets.timeouts import RetryBackoff
from hivetrain.swarm.flush import PendingFlush, flush_before_leaving
from hivetrain.swarm.leader.order_rpc import order_rollback
from hivetrain.swarm.manager import Manager
from hivetrain.swarm.member.service import LeaderGoneError
from hivetrain.swarm.new_manifest import changes_between, say_who_may_join, with_defaults
from hivetrain.swarm.notebook_card import status_card
from hivetrain.swarm.peer.admission import (
    AdmissionService,
    ask_to_be_admitted,
    enter,
    refresh_access_list,
    require_pinned,
)
from hivetrain.swarm.peer.dht_metrics import DhtMetrics, PeerMetrics
from hivetrain.swarm.peer.discovery import CLOCK_SECONDS, describe, first_to_answer
from hivetrain.swarm.peer.link_probe import Link, measure_link
from hivetrain.swarm.peer.peer import Peer
from hivetrain.swarm.peer.reachability import ask_for_dial_back

__all__ = [
    "CLOCK_SECONDS",
    "FEWEST_ROUNDS_KEPT",
    "AdmissionService",
    "Auxiliary",
    "DhtMetrics",
    "LeaderGoneError",
    "Link",
    "Manager",
    "Peer",
    "PeerMetrics",
    "PendingFlush",
    "RetainedPart",
    "RetryBackoff",
    "ask_for_dial_back",
    "ask_to_be_admitted",
    "changes_between",
    "describe",
    "download_retained_inputs",
    "enter",
    "first_to_answer",
    "flush_before_leaving",
    "found_run",
    "is_signed",
    "join_run",
    "measure_link",
    "order_rollback",
    "piece_sizes",
    "refresh_access_list",
    "require_pinned",
    "say_who_may_join",
    "status_card",
    "with_defaults",
]
