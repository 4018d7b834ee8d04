"""Keeps every test, and every process that it starts, off the network and on one thread."""

import os
import signal
import socket

import pytest

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_XET="1",
    HIVETRAIN_PORT_MAPPING="false",
    OMP_NUM_THREADS="1",
    TOKENIZERS_PARALLELISM="false",
    WANDB_ERROR_REPORTING="false",
    WANDB_MODE="offline",
)
# A shell starts background jobs with SIGINT ignored, and the processes that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no CUDA device")


@pytest.fixture
def swarm():
    from tests.support.swarm import Swarm

    with Swarm() as peers:
        yield peers


@pytest.fixture
def fingerprint_every_step(monkeypatch):
    monkeypatch.setattr("hivetrain.swarm.notary._FINGERPRINT_TIME_SHARE", 1e9)


@pytest.fixture
def unused_port():
    """A loopback port that is held, so that nothing else can listen on it."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
