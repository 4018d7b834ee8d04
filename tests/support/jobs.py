"""Small jobs that load in milliseconds."""

from pathlib import Path

from hivetrain.config.job import JobSettings
from hivetrain.tasks import Task, load_task, prepare_job

SMALL_LLAMA = {
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def small_settings(**changes) -> JobSettings:
    return JobSettings.parse({"model": SMALL_LLAMA, "sequence_length": 16, **changes})


def small_task(folder: Path, **changes) -> Task:
    return load_task(*prepare_job(small_settings(**changes), folder))
