"""`--bucket` and `--resume_from s3://`, from the command line."""

import shutil

from tests.support.s3 import secret_of
from tests.support.swarm import wait_until


def test_a_run_in_a_bucket_is_joined_restarted_and_resumed_from_there(store, organiser):
    bucket, keys = f"s3://first/{store.prefix}", {"environment": store.environment("first")}
    flags = [f"--bucket={bucket}", "--strategy=sparse", "--save_checkpoint_step_interval=10", "--log_level=debug"]
    coordinator = organiser.coordinator(*flags, "--max_steps=25", "--keep_checkpoints=2", **keys)
    first = organiser.trainer("first", f"--bucket={bucket}", **keys)
    assert (coordinator.wait(), first.wait()) == (0, 0)
    assert f"Pushed step 25 to {bucket}" in coordinator.output
    assert {key.split("/")[3][:7] for key in store.keys("/step-")} == {"step-20", "step-25"}

    # Now only the bucket has the steps after step 20, and only a listing tells the coordinator so.
    shutil.rmtree(organiser.folder / "state" / "updates")
    (header,) = [key for key in store.keys("/step-20-") if key.endswith("checkpoint.json")]
    coordinator = organiser.coordinator(*flags, "--max_steps=30", **keys)
    old = f"--resume_from=s3://first/{header.removesuffix('/checkpoint.json')}"
    second = organiser.trainer("second", old, f"--read_buckets={bucket}", **keys)
    assert "Caught up from the checkpoint of step 20 to step 25" in second.output
    assert (coordinator.wait(), second.wait()) == (0, 0)
    wait_until(lambda: len(set(store.seen("GET", "/history/"))) >= 5)

    before = set(store.keys("/checkpoints/"))
    moved = organiser.coordinator(*flags, "--keep_checkpoints=1", f"--resume_from={bucket}", name="moved", **keys)
    moved.expect("Pushed step 30")
    assert before < set(store.keys("/checkpoints/"))
    for text in (first.output, second.output, coordinator.output, moved.output):
        assert secret_of("first") not in text and "Signature" not in text
    for path in organiser.root.rglob("*"):
        assert not path.is_file() or secret_of("first").encode() not in path.read_bytes()
