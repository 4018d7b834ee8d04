import pytest
import torch
from blake3 import blake3

from hivetrain.errors import ConfigError
from tests.support.jobs import TEXT, small_task


@pytest.fixture
def prepare(tmp_path, organiser):
    (tmp_path / "corpus.txt").write_text("".join(f"{number} bees. " for number in range(2000)) + TEXT)

    def run(*flags):
        words = ["prepare", f"--data={tmp_path / 'corpus.txt'}", f"--output_dir={tmp_path / 'shards'}", *flags]
        command = organiser.command(*words, "--shard_tokens=512")
        return command.wait(), command.output

    return run


def test_prepared_data_gives_the_batches_that_its_source_does(tmp_path, prepare, pretrained):
    status, output = prepare(f"--tokenizer={pretrained}")
    assert status == 0 and f"--data {tmp_path / 'shards'}" in output
    direct = small_task(tmp_path / "a", data=tmp_path / "corpus.txt", tokenizer=str(pretrained), shard_tokens=512)
    prepared = small_task(tmp_path / "b", data=tmp_path / "shards")
    assert torch.equal(direct.batch(range(200)), prepared.batch(range(200)))
    assert prepared.tokenizer.eos_token == "<end>" and not list((tmp_path / "b").glob("*.shard"))


def test_prepared_data_is_not_written_over_nor_used_wrongly(tmp_path, prepare, pretrained):
    assert prepare()[0] == 0
    status, output = prepare()
    assert status == 2 and "holds prepared data already" in output
    with pytest.raises(ConfigError, match="prepared with another tokenizer"):
        small_task(tmp_path / "run", data=tmp_path / "shards", model=str(pretrained))
    next((tmp_path / "shards").glob("*.shard")).unlink()
    with pytest.raises(ConfigError, match="not whole"):
        small_task(tmp_path / "run", data=tmp_path / "shards")


def test_a_trainer_fetches_shards_as_it_needs_them_and_keeps_to_its_budget(tmp_path, prepare, organiser):
    assert prepare()[0] == 0
    coordinator = organiser.coordinator(f"--data={tmp_path / 'shards'}", "--max_steps=40")
    (downloads := tmp_path / "a" / "downloads").mkdir(parents=True)
    of_another_run, users_own = (downloads / f"{name}.bin" for name in (blake3(b"").hexdigest(), "0" * 64))
    of_another_run.touch()
    users_own.touch()
    trainer = organiser.trainer("a", "--cache_gb=4e-6")
    assert (trainer.wait(), coordinator.wait()) == (0, 0)
    assert not of_another_run.exists() and users_own.exists()
    kept = list((tmp_path / "a" / "downloads").glob("*.shard"))
    assert all(path.read_bytes() == (tmp_path / "shards" / path.name).read_bytes() for path in kept)
    # 640 samples of 17 tokens come from at least 21 shards.
    assert 2000 < sum(path.stat().st_size for path in kept) <= 4000
