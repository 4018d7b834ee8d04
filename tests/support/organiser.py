"""A small run's coordinator, standbys and trainers, as the commands that users start."""

import json
from contextlib import ExitStack, closing

from hivetrain.checkpoints.header import open_checkpoint
from hivetrain.transport.libp2p.key_file import KeyFile
from tests.support.commands import LOOPBACK, SMALL_RUN


class Organiser(ExitStack):
    """Each command has the folder `root / name`. Leaving the block kills them all."""

    def __init__(self, start, root):
        super().__init__()
        self.root, self.folder, self.address = root, root / "run", None
        self._start = start
        (root / "text.txt").write_text("Bees dance to tell the hive where the flowers are.\n" * 100)

    def command(self, *words, **options):
        return self.enter_context(self._start(*words, **options))

    def coordinator(self, *flags, name="run", wait=True, **options):
        own = [f"--output_dir={self.root / name}", f"--data={self.root / 'text.txt'}"]
        run = [flag for flag in SMALL_RUN if flag != LOOPBACK or "host" not in options]
        coordinator = self.command("coordinator", *run, *own, *flags, **options)
        if wait:
            self.address = coordinator.expect(r"trainer(?:\.py)? --initial_peers (\S+)\s")[1]
        return coordinator

    def name_the_standby(self):
        """Make its key ahead of time, and give the founder's flag."""
        (self.root / "standby").mkdir()
        with closing(KeyFile(self.root / "standby" / "identity.key")) as key:
            return f"--standbys={key.identity.peer_id}"

    def standby(self, *flags, **options):
        standby = self.command("coordinator", "--standby", *self._joining("standby", flags), *flags, **options)
        standby.peer_id = standby.expect(r"Standing by at step \d+ as (\w+)\n")[1]
        return standby

    def trainer(self, name, *flags, wait=True, **options):
        trainer = self.command("trainer", *self._joining(name, flags), "--device=cpu", *flags, **options)
        if wait:
            trainer.peer_id = trainer.expect(r"Joined at step \d+ as (\w+)\n")[1]
        return trainer

    def _joining(self, name, flags):
        listen = [] if any(flag.startswith("--host_maddrs") for flag in flags) else [LOOPBACK]
        return [f"--initial_peers={self.address}", f"--output_dir={self.root / name}", *listen]

    def metrics(self, name="run"):
        """The whole lines, having checked that no step is missing or repeated."""
        *whole, _ = (self.root / name / "metrics.jsonl").read_text().split("\n")
        lines = [json.loads(line) for line in whole]
        assert [line["step"] - lines[0]["step"] for line in lines] == list(range(len(lines)))
        return lines

    def progress(self, step, name="run"):
        return open_checkpoint(self.root / name / "checkpoints" / f"step-{step}").progress


def next_step(coordinator):
    return int(coordinator.expect_next(r"step (\d+),")[1])
