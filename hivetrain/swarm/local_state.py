"""What a trainer holds under local steps and the run does not: its inner optimizer, error buffer and local weights."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from hivetrain.errors import ProtocolError
from hivetrain.replica.state_tree import copy_to_cpu, flatten
from hivetrain.strategies.outer import LocalSteps
from hivetrain.swarm.context import RunContext

# After this many steps the saved moments describe other weights than the run's.
MAX_AGE_STEPS = 100


def local_state(context: RunContext) -> dict[str, Any] | None:
    """None unless this peer takes local steps. Call it in the state thread; the tensors may be the live ones."""
    replica, strategy = context.replica, context.replica.strategy
    if not isinstance(strategy, LocalSteps) or strategy.work is None:
        return None
    account = context.accounts_of_replica().get(context.peer.peer_id)
    return {
        "run": context.manifest.genesis,
        "rollbacks": context.replica_rollbacks,
        "step": replica.step,
        "commit_hash": replica.commit_hash,
        "peer": context.peer.peer_id,
        "committed_samples": account.samples if account else 0,
        "optimizer": replica.optimizer.state_dict()["state"],
        "unsent": strategy.unsent_progress(),
    }


@torch.no_grad()
def restore_local_state(context: RunContext, state: dict[str, Any]) -> list[str]:
    """Take up the parts that are still valid, and name them. Call it in the state thread, before any local step.

    Raises ProtocolError if the state does not fit the model or is not finite.
    """
    replica, strategy, me = context.replica, context.replica.strategy, context.peer.peer_id
    assert isinstance(strategy, LocalSteps)
    age, is_current = replica.step - state["step"], state["commit_hash"] == replica.commit_hash
    is_this_history = (state["run"], state["rollbacks"]) == (context.manifest.genesis, context.replica_rollbacks)
    if not (is_current or (is_this_history and 0 <= age <= MAX_AGE_STEPS)):
        return []
    if not all(tensor.isfinite().all() for tensor in flatten(state)[1].values()):
        raise ProtocolError("its values are not finite")
    # If the run has taken work from this peer since, some of the error buffer has been sent already.
    has_same_samples = state["peer"] == me and state["committed_samples"] == context.log.samples_at(me, replica.step)
    has_sent = not (is_current or has_same_samples)
    try:
        replica.load_optimizer_state(state["optimizer"])
        return ["inner optimizer", *strategy.restore_progress(state["unsent"], age, has_sent)]
    except (ValueError, TypeError, LookupError, RuntimeError) as error:
        replica.reset_optimizer_state()
        raise ProtocolError(f"it does not fit the model: {error}") from None


@contextlib.contextmanager
def keeping_local_state(context: RunContext) -> Iterator[None]:
    """Around a download of the run's state, which would start the local state afresh."""
    state = context.runtime.change_state(lambda: (own := local_state(context)) and copy_to_cpu(own))
    yield
    if state:
        # Whatever put this peer out of sync may have ruined that state too.
        with contextlib.suppress(ProtocolError):
            context.runtime.change_state(lambda: restore_local_state(context, state))
