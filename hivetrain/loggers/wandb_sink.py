"""Metrics and sample generations to Weights & Biases."""

from blake3 import blake3

from hivetrain.loggers.generations import COLUMNS, Generations
from hivetrain.loggers.sink import Row, Source

# With the others' underscores as spaces, these are the names of hivemind's own monitor, so existing dashboards work.
_NAMES = {"samples_per_second": "performance"}


class WandbSink:
    def __init__(self, project: str, source: Source, finish_seconds: float) -> None:
        import wandb

        # Only what is logged leaves the machine: no console output, command line, code, package list or host details.
        settings = wandb.Settings(
            console="off",
            disable_git=True,
            save_code=False,
            x_save_requirements=False,
            # Left empty, it would become the machine's name.
            host="hivetrain",
            x_disable_meta=True,
            x_disable_stats=True,
            x_disable_machine_info=True,
            finish_timeout=finish_seconds,
        )
        is_own = source.role != "coordinator"
        self._run = wandb.init(
            project=project,
            name=f"{source.run_id} ({source.role} {source.peer_id[-6:]})" if is_own else source.run_id,
            # The same id after a restart, so that the charts carry on.
            id=blake3(f"{source.peer_id} {source.run_id}".encode()).hexdigest()[:16],
            dir=source.folder,
            resume="allow",
            # Beside any run of the user's own, which stays `wandb.run`.
            reinit="create_new",
            settings=settings,
        )
        # Charts follow this key and not W&B's own counter, which cannot go back after a rollback.
        self._run.define_metric("*", step_metric="step")

    def write(self, rows: list[Row]) -> None:
        for row in rows:
            self._run.log({_name_for(name): value for name, value in row.items()})

    def write_generations(self, generations: Generations) -> None:
        import wandb

        rows = [[generations.step, *pair] for pair in generations.pairs]
        self._run.log({"step": generations.step, "generations": wandb.Table(columns=list(COLUMNS), data=rows)})

    def rewind(self, step: int) -> None:
        """W&B keeps both histories."""

    def close(self) -> None:
        self._run.finish()


def _name_for(name: str) -> str:
    # A task's own scores keep their spelling.
    return _NAMES.get(name) or name.replace("_", " ", 1 if name.startswith("eval_") else -1)
