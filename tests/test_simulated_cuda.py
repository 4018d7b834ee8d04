"""The simulated device catches what it claims to. Otherwise the cuda tests would pass on it for no reason."""

import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from tests.support import cuda_adamw
from tests.support.simulated_cuda import is_simulated

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not is_simulated(), reason="the device is not simulated")]


def take_faults(path):
    faults = path.read_text()
    path.write_text("")
    return faults


def test_mixed_devices_are_refused_and_written_down_even_in_a_child_process(cuda_faults):
    program = "import torch; torch.ones(2, device='cuda') + torch.ones(2)"
    child = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "RuntimeError: Expected all tensors to be on the same device" in child.stderr
    assert "same device" in take_faults(cuda_faults)


@pytest.mark.parametrize("use", [torch.sum, torch.Tensor.zero_], ids=["read", "write"])
def test_a_stream_must_wait_for_another_streams_write(cuda_faults, use):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    written = torch.cuda.current_stream().record_event()
    with torch.cuda.stream(side):
        with pytest.raises(RuntimeError, match="races with"):
            use(values)
        assert "races with" in take_faults(cuda_faults)
        side.wait_event(written)
        use(values)


def test_a_write_must_wait_for_another_streams_read(cuda_faults):
    values, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        values.sum()
    with pytest.raises(RuntimeError, match="races with"):
        values.zero_()
    assert "races with" in take_faults(cuda_faults)
    side.synchronize()
    values.zero_()


def test_memory_is_counted_and_runs_out():
    before = torch.cuda.memory_allocated()
    values = torch.empty(1000, device="cuda")
    assert torch.cuda.memory_allocated() - before == values.nbytes
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(torch.cuda.mem_get_info()[0] + 1, dtype=torch.uint8, device="cuda")


def test_only_pinned_memory_says_that_it_is():
    assert torch.empty(8, pin_memory=True)[4:].is_pinned() and not torch.empty(8).is_pinned()


def test_fused_adamw_takes_cudas_step_and_not_the_cpus():
    torch.manual_seed(0)
    layer, gradient = nn.Linear(64, 64, bias=False), torch.randn(64, 64)

    def second_moment(optimizer_class, device):
        (weight,) = copy.deepcopy(layer).to(device).parameters()
        optimizer, weight.grad = optimizer_class([weight], fused=True), gradient.to(device)
        optimizer.step()
        return optimizer.state[weight]["exp_avg_sq"].cpu()

    on_card = second_moment(torch.optim.AdamW, "cuda")
    assert torch.equal(on_card, second_moment(cuda_adamw.AdamW, "cpu"))
    assert not torch.allclose(on_card, second_moment(torch.optim.AdamW, "cpu"), rtol=5e-6, atol=0)
