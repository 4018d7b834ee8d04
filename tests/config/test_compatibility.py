"""A peer that is one release behind."""

import json

import pytest

from hivetrain.config.compatibility import for_other_releases
from hivetrain.config.run import RunSettings
from hivetrain.errors import MismatchError
from hivetrain.protocol.manifest import Manifest
from hivetrain.tasks.job import JOB_VERSION, Job, read_job


class LaterSettings(RunSettings):
    novelty: int = 0


class LaterJob(Job):
    novelty: int = 0


def read_manifest(novelty):
    blueprint = {"parameters": [], "buffers": [], "optimizer": "", "optimizer_attributes": {}, "groups": []}
    settings = for_other_releases(LaterSettings(run_id="r", max_steps=7, novelty=novelty))
    fields = {"genesis": "0" * 64, "founder": "Qm", "blueprint": blueprint, "job": {}, "files": {}, "more": 1}
    return Manifest.from_bytes(json.dumps(fields | {"settings": settings}).encode()).settings.max_steps


def read_later_job(novelty):
    return read_job(for_other_releases(LaterJob(version=JOB_VERSION, seed=7, novelty=novelty))).seed


@pytest.mark.parametrize("read", [read_manifest, read_later_job])
def test_a_new_setting_matters_only_if_the_run_uses_it(read):
    assert read(novelty=0) == 7
    with pytest.raises(MismatchError, match=r"uses 'novelty'.*upgrade hivetrain"):
        read(novelty=1)
