"""`released/in_a_bucket/` has the bucket of a run of four steps, in layout v1, and that run's folder.

The folder lacks its checkpoints and updates, so only the bucket has them. The run's key was made for this test and
guards nothing.
"""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from hivetrain.checkpoints.bucket_store import download_checkpoint
from tests.support.jobs import SMALL_LLAMA

RELEASED = Path(__file__).with_name("released")
MODEL = SMALL_LLAMA | {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}


@pytest.fixture
def bucket(tmp_path):
    return shutil.copytree(RELEASED / "in_a_bucket" / "bucket", tmp_path / "bucket")


def test_its_checkpoints_are_found_by_the_bucket_the_run_or_their_own_name(bucket, tmp_path):
    (older,) = bucket.glob("checkpoints/*/step-2-*")
    found = [download_checkpoint(str(place), tmp_path / place.name / "new") for place in (bucket, older.parent, older)]
    assert [checkpoint.progress.step for checkpoint in found] == [4, 4, 2]
    tokens = AutoTokenizer.from_pretrained(found[0].folder)("Bees", return_tensors="pt").input_ids
    assert AutoModelForCausalLM.from_pretrained(found[0].folder)(tokens).logits.isfinite().all()


def test_its_run_resumes_from_it_serves_its_history_and_adds_to_it(bucket, organiser):
    shutil.copytree(RELEASED / "in_a_bucket" / "run", organiser.folder)
    (older,) = bucket.glob("checkpoints/*/step-2-*")
    run = [f"--model={json.dumps(MODEL)}", f"--data={RELEASED / 'lines.txt'}", "--max_steps=6", "--keep_checkpoints=2"]
    coordinator = organiser.coordinator(*run, f"--bucket={bucket}", f"--resume_from={bucket}")
    trainer = organiser.trainer("a", f"--resume_from={older}", f"--read_buckets={bucket}")
    assert "Caught up from the checkpoint of step 2 to step 4" in trainer.output
    assert (trainer.wait(), coordinator.wait()) == (0, 0)
    assert sorted(folder.name[:6] for folder in older.parent.glob("step-*")) == ["step-4", "step-6"]
    assert len(organiser.metrics()) == 6
