"""Gets FSDP1 and DeepSpeed past the frameworks' checks for a GPU. All that they then run on gloo ranks is their own."""

import functools
import os

import torch

from hivetrain.trainer.zero.loading import import_deepspeed

CPU = torch.device("cpu")


def pretend():
    """It cannot be undone, so call it only in a process of its own."""
    library = import_deepspeed(CPU)

    from accelerate import DistributedType, PartialState
    from lightning.pytorch.strategies import DDPStrategy, deepspeed
    from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector
    from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel

    _AcceleratorConnector._check_strategy_and_fallback = lambda _: None
    deepspeed.DeepSpeedStrategy.setup_environment = DDPStrategy.setup_environment
    deepspeed._validate_device_index_selection = lambda _: None

    # DeepSpeed and FSDP1 take the CPU, but Lightning names a device by its index, and the CPU has none.
    initialize = library.initialize
    library.initialize = lambda **named: initialize(**named | {"args": None})
    wrap = FullyShardedDataParallel.__init__
    FullyShardedDataParallel.__init__ = functools.wraps(wrap)(
        lambda *args, **named: wrap(*args, **named | {"device_id": CPU})
    )

    # DeepSpeed asks for fast fp16 kernels. torch's slow ones will do.
    library.get_accelerator().is_fp16_supported = lambda: True

    # FSDP1 frees a gathered weight once it has moved it to the CPU, which here would free the only copy.
    FullStateDictConfig.offload_to_cpu = property(lambda _: False, lambda *_: None)

    # Accelerate shards only among ranks that it takes for GPUs. With `use_cpu` it is left as it is.
    choose = PartialState._prepare_backend
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda state, cpu, *rest: (
        choose(state, cpu, *rest) if cpu else ("gloo", DistributedType.MULTI_GPU)
    )
