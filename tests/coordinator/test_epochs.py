"""Real runs train on each document once an epoch, judged by the text of the batches that their commits name."""

import json
import signal
from collections import Counter

import pytest

from tests.support.jobs import small_task
from tests.support.organiser import next_step
from tests.support.replay import batches_of, commits_in

RECORDS = [f"bee {number}" + "z" * (number % 12) for number in range(203)]


@pytest.fixture
def flags(organiser):
    for name, texts in {"a": RECORDS[:75], "b": RECORDS[75:], "eval": ["bee zz", "bee z"]}.items():
        (organiser.root / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    a, b, held_out = (organiser.root / f"{name}.jsonl" for name in ("a", "b", "eval"))
    return ["--data", a, b, f"--eval_data={held_out}", "--packing=false", "--shard_tokens=512"]


def texts_in(organiser, commits):
    data = [organiser.root / "a.jsonl", organiser.root / "b.jsonl"]
    options = {"data": data, "eval_data": organiser.root / "eval.jsonl", "packing": False, "shard_tokens": 512}
    task = small_task(organiser.root / "again", **options)
    rows = (row for commit in commits for batch in batches_of(task, commit) for row in batch)
    return Counter(bytes(row[row >= 0].tolist()).decode() for row in rows)


def each_record(times):
    return Counter({f"{text}\n"[:16]: times for text in RECORDS})


@pytest.mark.parametrize("strategy", ["gradients", "gradients --overlap", "diloco", "sparse", "slices"])
def test_an_epoch_is_every_record_once(organiser, flags, strategy):
    coordinator = organiser.coordinator(
        *flags, "--num_train_epochs=2", "--min_peers=2", "--strategy", *strategy.split()
    )
    trainers = [organiser.trainer(name, f"--batch_size_per_step={size}", wait=False) for name, size in ("a3", "b4")]
    assert [each.wait() for each in (*trainers, coordinator)] == [0, 0, 0]
    assert texts_in(organiser, commits_in(organiser.folder)) == each_record(2)
    start, *_, last = organiser.metrics()
    tokens = sum(map(len, each_record(1)))
    assert (last["epoch"], last["tokens"]) == (2, 2 * tokens) and last["learning_rate"] < 0.003
    assert start["step"] == 0 and start["eval_loss"] > 5 > last["eval_loss"]
    cut = sum(len(text) >= 16 for text in RECORDS)
    said = f"2 files (a.jsonl, b.jsonl), {tokens:,} tokens, 203 samples an epoch, of which {cut} are cut short"
    assert said in coordinator.output and said in trainers[0].output


def test_a_run_whose_rounds_take_turns_ends_if_a_restart_asks_for_fewer_epochs(organiser):
    coordinator = organiser.coordinator("--strategy=slices", "--num_train_epochs=300")
    organiser.trainer("a")
    coordinator.expect(r"step \d+, epoch [1-9]")
    coordinator.process.kill()
    coordinator.process.wait()
    assert organiser.coordinator("--strategy=slices", "--num_train_epochs=0.1", wait=False).wait() == 0


def test_deaths_a_restart_and_a_takeover_lose_and_repeat_nothing(organiser, flags):
    flags += ["--num_train_epochs=12", "--save_checkpoint_step_interval=20", "--standbys=all"]
    coordinator = organiser.coordinator(*flags)
    doomed, steady = (organiser.trainer(name, wait=False) for name in "ab")
    doomed.expect("Joined at")
    steady.expect("Joined at")
    next_step(coordinator)
    doomed.process.send_signal(signal.SIGKILL)
    next_step(coordinator)
    coordinator.process.send_signal(signal.SIGKILL)
    steady.expect("This peer leads the run now")
    steady.process.send_signal(signal.SIGSTOP)
    coordinator.wait()
    coordinator, again = organiser.coordinator(*flags, wait=False), organiser.trainer("a", wait=False)
    coordinator.expect("Loaded the checkpoint|This run is private")
    steady.process.send_signal(signal.SIGCONT)
    assert [each.wait() for each in (steady, again, coordinator)] == [0, 0, 0]
    assert texts_in(organiser, commits_in(organiser.folder)) == each_record(12)
    assert organiser.command("audit", organiser.folder).wait() == 0


def test_a_validator_rebuilds_dealt_batches(organiser, flags):
    coordinator = organiser.coordinator(*flags, "--num_train_epochs=4", "--validators=coordinator", "--min_peers=2")
    trainers = [organiser.trainer(name, wait=False) for name in "ab"]
    assert [each.wait() for each in (*trainers, coordinator)] == [0, 0, 0]
    commits = commits_in(organiser.folder)
    records = organiser.progress(commits[-1].step).records.values()
    assert texts_in(organiser, commits) == each_record(4)
    assert sum(record.passed for record in records) > 0 == sum(record.failed for record in records)


def test_a_rollback_skips_the_samples_of_the_undone_steps_and_makes_up_their_number(organiser, flags):
    flags += ["--save_checkpoint_step_interval=5", "--num_train_epochs=1"]
    first = organiser.coordinator(*flags, "--max_steps=8")
    assert (organiser.trainer("a").wait(), first.wait()) == (0, 0)
    before = commits_in(organiser.folder)
    rollback = organiser.command("rollback", f"--output_dir={organiser.folder}", "--step=5")
    assert rollback.wait() == 0 and "skipped" in rollback.output
    second = organiser.coordinator(*flags)
    assert (organiser.trainer("a").wait(), second.wait()) == (0, 0)
    undone, kept = (
        [index for commit in commits for share in commit.shares for index in share.indices()]
        for commits in (before[5:], commits_in(organiser.folder))
    )
    assert undone and sorted(undone + kept) == list(range(203 + len(undone)))


def test_the_baseline_takes_the_same_epochs(organiser, flags):
    assert organiser.coordinator(*flags, "--num_train_epochs=1", "--baseline", "--device=cpu", wait=False).wait() == 0
    start, *steps = organiser.metrics("run/baseline")
    assert [line["samples"] for line in steps] == [16] * 12 + [11] and start["eval_loss"] > 5
    assert steps[-1]["tokens"] == sum(map(len, each_record(1)))
