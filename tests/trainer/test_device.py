import pytest
import torch

from hivetrain.config.hardware import HardwareSettings
from hivetrain.errors import ConfigError
from hivetrain.trainer.device import pick_hardware


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ConfigError, match="--device cuda:99"):
        pick_hardware(HardwareSettings(device="cuda:99"))


def test_the_cpu_trains_in_fp32_unless_told_otherwise():
    assert str(pick_hardware(HardwareSettings(device="cpu"))) == "cpu in fp32"
    assert str(pick_hardware(HardwareSettings(device="cpu", precision="bf16"))) == "cpu in bf16"


def test_ranks_cannot_all_be_sent_to_one_card():
    with pytest.raises(ConfigError, match="CUDA_VISIBLE_DEVICES"):
        pick_hardware(HardwareSettings(device="cuda:0"), local_rank=1)


@pytest.mark.cuda
@pytest.mark.parametrize("allowed", [True, False])
def test_tf32_changes_a_product_only_if_it_is_allowed(allowed):
    hardware = pick_hardware(HardwareSettings(tf32=allowed))
    matrix = torch.randn(512, 512, device=hardware.device)
    error = (matrix @ matrix - matrix.double() @ matrix.double()).abs().max()
    assert (error > 1e-3) == (allowed and torch.cuda.get_device_capability() >= (8, 0))
    assert "GB on cuda" in hardware.peak_memory()
