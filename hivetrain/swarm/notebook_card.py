"""A peer's status as a small piece of HTML, for notebooks."""

import html

from hivetrain.display import duration
from hivetrain.swarm.manager import Manager

# The card inherits the notebook's colours, so it suits any theme.
_FRAME = "display:inline-block;min-width:22em;padding:.7em 1em;border:1px solid #8886;border-radius:8px"
_ROW = '<div style="display:flex;justify-content:space-between;gap:2em"><span style="opacity:.7">{}</span>{}</div>'


def status_card(manager: Manager) -> str:
    commit, stats = manager.last_commit, manager.stats
    settings, step = manager.settings, manager.replica.step
    last = manager.run.last_step or settings.expected_steps
    traffic = manager.peer.node.traffic
    facts = {
        "Step": f"{step:,} of {last:,}" if last else f"{step:,}",
        "Loss": commit and commit.loss is not None and f"{commit.loss:.4f}",
        "Trainers": commit and f"{commit.alive_peers:,}",
        "Samples from here": f"{manager.committed_samples:,}",
        "Share of the work": stats.run_samples and f"{stats.share_of_run:.1%} over {duration(stats.seconds)}",
        "Sent, received": f"{traffic.sent / 1e6:,.1f} MB, {traffic.received / 1e6:,.1f} MB",
        "This peer": manager.peer.settings.name or f"…{manager.peer.peer_id[-8:]}",
    }
    rows = "".join(_ROW.format(name, _as_text(str(fact))) for name, fact in facts.items() if fact)
    bar = f'<progress value="{step}" max="{last}" style="width:100%"></progress>' if last else ""
    title = f"<b>{_as_text(settings.run_id)}</b> · {settings.strategy} · {_state(manager)}"
    return f'<div style="{_FRAME}"><div style="margin-bottom:.4em">{title}</div>{bar}{rows}</div>'


def _as_text(text: str) -> str:
    # The class keeps a notebook from reading dollar signs as mathematics.
    return f'<span class="tex2jax_ignore mathjax_ignore">{html.escape(text)}</span>'


def _state(manager: Manager) -> str:
    if manager.finished or manager.stats.ended is not None:
        return "finished" if manager.finished else "closed"
    if manager.inbox.error is not None or not manager.in_sync:
        return "out of sync" if manager.inbox.error is None else "stopped by an error"
    if manager.run.is_paused:
        return "paused"
    return (
        manager.run.election.role if manager.run.election.role in ("leading", "following") else "looking for its leader"
    )
