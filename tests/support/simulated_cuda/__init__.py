"""A CUDA device for a machine without one. Put this module's name before any Python command:

    python -m tests.support.simulated_cuda trainer.py --device cuda ...
    python -m tests.support.simulated_cuda -m pytest -m cuda

That process, and every Python that it starts, finds one card, whose memory is the host's. Work on it is done at once by
the CPU's kernels, under CUDA's rules:

- An operation on tensors of different devices is an error.
- So is a race: two streams use one allocation, one of them writes, and no event or wait orders them.
- Memory is counted and can run out, and the host's can be pinned. Launches and the host's waits are counted too.
- Matrix products round as TF32, fp16 and bf16 do, and fused Adam and AdamW round as CUDA's kernels do.

It says nothing of speed, NCCL, `torch.compile`, other kernels' rounding, or kernels that CUDA lacks. It does not notice
a tensor that is freed, or a pinned buffer that the host touches, while a stream still uses it.
"""

import os

# Environment variables, so that child processes inherit them.
LIBRARY_VARIABLE = "SIMULATED_CUDA_LIBRARY"
# Names a file that lists every broken rule, in case the program swallows the error. By default they go to stderr.
FAULTS_VARIABLE = "SIMULATED_CUDA_FAULTS"


def is_simulated():
    return LIBRARY_VARIABLE in os.environ
