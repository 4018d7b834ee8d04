"""Where a process writes its metrics and its log, beside the terminal."""

from pathlib import Path

from pydantic import Field

from hivetrain.config.base import Settings


class LoggerSettings(Settings):
    wandb_project: str | None = Field(default=None, description="Also log to this Weights & Biases project.")
    tensorboard: bool = Field(default=False, description="Also write TensorBoard events, to output_dir/tensorboard.")
    csv: bool = Field(default=False, description="Also write the metrics as CSV, to a file in output_dir.")


class LogFileSettings(Settings):
    log_file: Path | None = Field(default=None, description="Also write the log to this file, which rotates.")
    log_file_mb: float = Field(default=10.0, ge=0.001, le=1e6, description="Megabytes at which the log file rotates.")
    log_files_kept: int = Field(default=5, ge=1, le=1000, description="How many rotated log files stay.")
