import sys

import pytest

import hivetrain
from hivetrain.config.arguments import CoordinatorSettings
from hivetrain.config.subnet import ChainSettings
from hivetrain.coordinator.run import made_ready
from hivetrain.errors import ConfigError
from hivetrain.subnet.wallet import load_hotkey
from tests.support.jobs import small_task
from tests.support.swarm import ROOT

USES = {
    "peft": lambda folder: small_task(folder, model=str(folder / "pretrained"), lora_rank=2).build_model(True),
    "accelerate": lambda _: hivetrain.CollaborativeTrainer(collaboration={}),
    "lightning": lambda _: hivetrain.CollaborativeStrategy,
    "bittensor": lambda _: load_hotkey(ChainSettings(netuid=1)),
    "wandb": lambda _: made_ready(CoordinatorSettings(run_id="a", target_batch_size=1, wandb_project="a")),
}


@pytest.mark.usefixtures("pretrained")
@pytest.mark.parametrize("package", USES)
def test_a_missing_package_is_named_with_its_install_command(tmp_path, monkeypatch, package):
    assert hivetrain.CollaborativeTrainer
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, "hivetrain.integrations.lightning", raising=False)
    with pytest.raises(ConfigError, match=f"pip install {package} ") as caught:
        USES[package](tmp_path)
    extra = str(caught.value).partition(".[")[2].partition("]")[0]
    assert f"\n    {package}>" in (ROOT / "setup.cfg").read_text().partition(f"\n{extra} =")[2].partition(" =\n")[0]
