"""The settings that most people need. `--help` shows only these, and `--help_all` shows them first."""

from hivetrain.config.arguments import (
    Arguments,
    BaselineArguments,
    CoordinatorArguments,
    DemoArguments,
    PrepareArguments,
    TrainerArguments,
    ValidatorArguments,
)
from hivetrain.config.doctor import DoctorArguments
from hivetrain.config.expert import ExpertArguments
from hivetrain.config.plan import PlanArguments

_TRAINING = ("model", "data", "sequence_length", "target_batch_size", "max_steps", "learning_rate")
_JOINING = ("initial_peers", "invite", "name", "output_dir", "device")

_COMMON: dict[type[Arguments], tuple[str, ...]] = {
    CoordinatorArguments: ("run_id", *_TRAINING, "strategy", "output_dir", "host_maddrs", "address", "hub_repo"),
    TrainerArguments: (*_JOINING, "batch_size_per_step", "max_hours", "max_upload_mbps"),
    ValidatorArguments: (*_JOINING, "identity_path"),
    DoctorArguments: ("initial_peers", "invite", "device", "batch_size_per_step", "trial_seconds"),
    DemoArguments: ("peers", *_TRAINING, "strategy", "output_dir", "device"),
    BaselineArguments: ("run_id", *_TRAINING, "output_dir", "device"),
    PlanArguments: ("peers", "bandwidth", "upload_mbps", "clients", "tflops", "model", "target_batch_size", "strategy"),
    ExpertArguments: ("run_id", *_JOINING, "task", "model", "data", "max_steps", "learning_rate", "serve_only"),
    PrepareArguments: ("data", "output_dir", "tokenizer", "text_column", "eval_data"),
}


def common_settings(command: type[Arguments]) -> tuple[str, ...]:
    """A command that is not listed here has few settings, so all of them count as common."""
    return _COMMON.get(command, tuple(command.model_fields))
