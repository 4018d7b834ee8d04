"""Lets the inner optimizer's step hooks work on the model's parameters, even where it steps fp32 masters."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from hivetrain.replica.parameters import SharedParameter


@contextlib.contextmanager
def masters_in_model(optimizer: torch.optim.Optimizer, parameters: Sequence[SharedParameter]) -> Iterator[None]:
    """Within it, each of the model's parameters has its master's values and gradient, in the same memory.

    Otherwise a hook would find no gradient there, and what it wrote would be overwritten from the master.
    """
    has_hooks = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    lent = [
        (each, each.working.data, each.master.data)
        for each in parameters
        if has_hooks and each.master is not each.working
    ]
    try:
        for parameter, _, masters_data in lent:
            parameter.working.grad = None
            parameter.working.data = masters_data
            parameter.working.grad = parameter.master.grad
        yield
        for parameter, _, masters_data in lent:
            # A hook may assign to `data` rather than edit in place.
            if parameter.working.data_ptr() != masters_data.data_ptr():
                parameter.master.data.copy_(parameter.working.data)
    finally:
        for parameter, own_data, _ in lent:
            parameter.working.grad = None
            parameter.working.data = own_data
