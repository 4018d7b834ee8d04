"""`released/` has a prepared folder of data format 1, and a run on the same text with a job of version 2.

The run's key was made for this test and guards nothing. Its port was taken out of `coordinator.json`.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.jobs import small_task

RELEASED = Path(__file__).with_name("released")


def test_a_prepared_folder_gives_all_its_text_in_an_epoch(tmp_path):
    task = small_task(tmp_path, data=RELEASED / "prepared", packing=False)
    rows = [*task.batch(range(task.dataset.samples)), *task._corpus.held_out(None)]
    text = "".join(bytes(row[row >= 0].tolist()).decode() for row in rows)
    assert sorted(text) == sorted((RELEASED / "lines.txt").read_text())


@pytest.fixture
def folder(organiser):
    return shutil.copytree(RELEASED / "run", organiser.folder)


def test_a_run_passes_its_audit_and_trains_on(organiser, folder):
    assert organiser.command("audit", folder).wait() == 0
    before = json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])
    coordinator = organiser.coordinator(f"--data={RELEASED / 'lines.txt'}", "--split_text=lines", "--max_steps=6")
    assert (organiser.trainer("a").wait(), coordinator.wait()) == (0, 0)
    lines = organiser.metrics()
    assert lines[1] == before and lines[2]["tokens"] - before["tokens"] == pytest.approx(256, abs=15)
    assert lines[-1]["loss"] < before["loss"] and organiser.command("audit", folder).wait() == 0
