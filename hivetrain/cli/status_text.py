"""What `hivetrain status` prints for a person."""

from typing import Any

from hivetrain.display import duration, table
from hivetrain.protocol.overview import TRAINING_PHASES, Overview, PeerView
from hivetrain.protocol.wire import printable

_LISTED_PEERS = 50
_HEADINGS = ("name", "state", "samples", "share", "verified", "samples/s", "last seen", "peer")


def describe_run(run: Overview) -> str:
    facts = {
        "Run": f"{run.run_id}: {run.parameters:,} parameters, {run.strategy}, {run.compression}",
        "State": _state(run),
        "Step": _progress(run),
        "Loss": None if run.loss is None else f"{run.loss:.4f}, at a learning rate of {run.learning_rate or 0:.3g}",
        "Speed": _speed(run),
        "Samples": f"{run.total_samples:,}" + (f" ({run.total_tokens:,} tokens)" if run.total_tokens else ""),
        "Data": run.data,
        "Epoch": run.epoch is not None and f"{run.epoch:.2f}",
        "Orders": run.order and run.order.changes_from(None),
        "Leader": run.leader,
    }
    lines = [printable(f"{name + ':':<9}{fact}") for name, fact in facts.items() if fact]
    rows = [_row(peer, run) for peer in run.peers[:_LISTED_PEERS]]
    more = [f"and {len(run.peers) - len(rows):,} more, which --json lists"] * (len(run.peers) > len(rows))
    return "\n".join([*lines, "", table(_HEADINGS, rows), *more])


def _state(run: Overview) -> str:
    trainers = f"{run.trainers:,} trainer{'s' * (run.trainers != 1)}"
    if run.phase == "waiting":
        return f"waiting for trainers; it has {run.trainers:,}, and needs {run.min_peers if not run.step else 1:,}"
    if run.phase != "computing":
        return f"{run.phase}, with {trainers}"
    target = f" of {run.target_batch_size:,}" if run.target_batch_size else ""
    window = "" if run.window_left is None else f", {duration(run.window_left)} left in the window"
    return f"computing, with {trainers}: {run.round_samples:,}{target} samples{window}"


def _speed(run: Overview) -> str | None:
    if not run.seconds_per_step:
        return None
    if run.phase not in TRAINING_PHASES:
        return "0.0 samples/s"
    return f"{run.samples_per_second:,.1f} samples/s, {run.seconds_per_step:.3g} s a step"


def _progress(run: Overview) -> str:
    if run.last_step is None:
        return f"{run.step:,}"
    is_going = run.phase in TRAINING_PHASES and run.seconds_left
    left = f", about {duration(run.seconds_left or 0)} to go" if is_going else ""
    return f"{run.step:,} of {run.last_step:,} ({run.step / max(1, run.last_step):.0%}){left}"


def _row(peer: PeerView, run: Overview) -> list[str]:
    is_here = peer.state not in ("left", "banned")
    return [
        peer.name,
        peer.role if peer.state == "serving" else peer.state,
        f"{peer.samples:,}",
        f"{peer.samples / max(1, run.total_samples):.1%}",
        "" if peer.verified is None or not peer.samples else f"{peer.verified / peer.samples:.0%}",
        f"{peer.samples_per_second if run.phase in TRAINING_PHASES else 0:,.1f}",
        "now" if is_here else "" if peer.last_seen is None else f"{duration(peer.last_seen)} ago",
        peer.peer,
    ]


def describe_stock_run(run: dict[str, Any]) -> str:
    loss = "" if run["loss"] is None else f", loss {run['loss']:.4f}"
    rows = [[peer["peer"], f"{peer['step']:,}", f"{peer['samples_per_second'] or 0:,.1f}"] for peer in run["peers"]]
    heading = printable(f"{run['run_id']}, a stock hivemind run: step {run['step']:,}{loss}")
    return f"{heading}\n\n{table(('peer', 'step', 'samples/s'), rows)}"
