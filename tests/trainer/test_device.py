import pytest
import torch

from hivetrain.errors import ConfigError
from hivetrain.trainer.device import Hardware, pick_hardware
from tests.support.jobs import small_task


def test_a_device_that_is_not_there_is_refused():
    with pytest.raises(ConfigError, match="--device cuda:99"):
        pick_hardware("cuda:99")


def test_the_cpu_trains_in_fp32():
    assert str(pick_hardware("cpu")) == "cpu in fp32"


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_bf16_changes_the_loss_slightly_and_leaves_gradients_fp32(tmp_path, device):
    hardware = Hardware(pick_hardware(device).device, uses_bf16=True)
    task = small_task(tmp_path)
    model, batch = task.build_model(True).to(hardware.device), task.batch("a", 0, 4)
    exact, _ = task.loss(model, batch)
    with hardware.autocast():
        loss, _ = task.loss(model, batch)
    loss.backward()
    task.build_optimizer(model).step()
    assert 0 < abs(loss.item() - exact.item()) < 0.05
    assert {parameter.grad.dtype for parameter in model.parameters()} == {torch.float32}
