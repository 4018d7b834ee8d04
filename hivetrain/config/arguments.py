"""The arguments of each command: the one definition of its YAML keys, flags, variables and help."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, ModelWrapValidatorHandler, field_validator, model_validator

from hivetrain.config.base import Settings
from hivetrain.config.data import DataSettings
from hivetrain.config.hardware import DeviceSettings, FollowerSettings, HardwareSettings, RankSettings
from hivetrain.config.job import TEXT_TASKS, JobSettings, check_task_name
from hivetrain.config.loggers import LogFileSettings, LoggerSettings
from hivetrain.config.output import OutputSettings, check_folder
from hivetrain.config.peer import PeerSettings
from hivetrain.config.post_training import read_rewards
from hivetrain.config.run import RunSettings
from hivetrain.config.strategy import AUTO, StrategySettings
from hivetrain.config.subnet import BLOCK_SECONDS, ChainSettings, WeightsSettings

S = TypeVar("S", bound=Settings)

LOOPBACK = "/ip4/127.0.0.1/tcp/0"


class Arguments(Settings):
    """What every command takes."""

    default_config: ClassVar[str | None] = None
    """Stands in for the file when there is no --config."""
    positional: ClassVar[str | None] = None
    """The field that a word without a flag stands for."""

    log_level: Literal["debug", "info", "warning", "error"] = Field(default="info", description="How much to log.")

    @field_validator("log_level", mode="before")
    @classmethod
    def _lower_log_level(cls, value: Any) -> Any:
        return value.lower() if isinstance(value, str) else value

    def stated(self, names: Iterable[str]) -> dict[str, Any]:
        """The values of those of `names` that were given, and not left to their defaults."""
        return {name: getattr(self, name) for name in self.model_fields_set.intersection(names)}

    def _select(self, part: type[S]) -> S:
        """The fields of `part`. One whose value is its default stays unset, so that a reader can tell."""
        values = {name: getattr(self, name) for name in part.model_fields}
        return part.parse(
            {
                name: value
                for name, value in values.items()
                if name in self.model_fields_set or value != part.model_fields[name].default
            }
        )


class CacheSettings(Settings):
    """For a peer that fetches a run's data."""

    cache_gb: float = Field(default=10.0, gt=0, le=1e6, description="Gigabytes of the run's data to keep on the disk.")
    use_hub_login: bool = Field(
        default=False, description="Read the base model of a LoRA or dpo run from the Hub with your own login."
    )


class JoinerArguments(Arguments, LogFileSettings, CacheSettings, ChainSettings, PeerSettings):
    """For a peer that takes its model and data from the run."""

    run_id: str | None = Field(
        default=None, description="The run to join. Needed only if the address is a plain DHT node."
    )
    output_dir: Path | None = Field(
        default=None, description="Keep the identity and the run's files here, and not in ~/.local/state/hivetrain."
    )
    task: str | None = Field(default=None, description="Let a run train this task of its organiser's: module:Class.")
    rewards: list[str] | None = Field(
        default=None, description="Let a run use these rewards of its organiser's: module:function."
    )

    @field_validator("rewards", mode="before")
    @classmethod
    def _read_rewards(cls, value: Any) -> Any:
        return read_rewards(value)

    @field_validator("task")
    @classmethod
    def _check_task(cls, value: str | None) -> str | None:
        return None if value is None else check_task_name(value)

    @field_validator("output_dir")
    @classmethod
    def _check_output_dir(cls, value: Path | None) -> Path | None:
        return check_folder(value)

    @model_validator(mode="after")
    def _check_initial_peers(self) -> Self:
        if self.initial_peers is None and self.netuid is None:
            raise ValueError("--initial_peers is missing; pass the address that the run's coordinator printed")
        return self

    def peer_settings(self) -> PeerSettings:
        return self._select(PeerSettings)


class ValidatorArguments(JoinerArguments, WeightsSettings, FollowerSettings, DeviceSettings):
    """Check the work of a run's peers, if the run names this validator. With --netuid, set the subnet's weights."""

    def hardware_settings(self) -> HardwareSettings:
        return HardwareSettings(**self._select(DeviceSettings).model_dump())


class TrainerArguments(JoinerArguments, LoggerSettings, RankSettings, HardwareSettings):
    """Lend this machine to a run. The model, the data and the schedule come from the run."""

    batch_size_per_step: int | None = Field(
        default=None, gt=0, le=2**20, description="Samples in a micro-batch; by default, as many as the run suggests."
    )
    resume_from: str | None = Field(
        default=None, description="Take the model from a recent checkpoint: a folder, a bucket or hf://OWNER/NAME@TAG."
    )
    max_hours: float | None = Field(default=None, gt=0, le=1e5, description="Leave the run after this many hours.")
    auxiliary: bool = Field(default=False, description="Train nothing: only reduce, and relay for peers behind NAT.")

    @model_validator(mode="after")
    def _check_auxiliary(self) -> Self:
        if self.auxiliary and self.client_mode:
            raise ValueError("an auxiliary peer is of use only if others can dial it; drop --client_mode")
        if self.auxiliary and self.max_upload_mbps:
            raise ValueError("what an auxiliary peer relays cannot be capped; state --bandwidth, not --max_upload_mbps")
        if self.auxiliary and self.resume_from is not None:
            raise ValueError("an auxiliary peer holds no model; drop --resume_from")
        return self


class CoordinatorSettings(Arguments, OutputSettings, WeightsSettings, PeerSettings, RunSettings):
    """A coordinator's, whatever it trains."""

    # A standby needs none, so it is required below instead.
    run_id: str = Field(default="", min_length=1, max_length=200, description="The run's name.")

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if not (self.run_id or self.standby):
            raise ValueError("run_id is missing; pass --run_id, or a file that sets it, as --config tiny")
        if self.address and self.address_from:
            raise ValueError("address and address_from both say what to announce; keep one of them")
        if self.monitor_only:
            if self.initial_peers is None:
                raise ValueError("--monitor_only has no run to watch; pass --initial_peers with one peer's address")
            if self.netuid is not None:
                raise ValueError("--monitor_only cannot watch a subnet's miners; use `hivetrain status`")
            if self.standby or self.resume_from is not None:
                raise ValueError("--monitor_only holds no model; drop it, or else --standby and --resume_from")
            return self
        if self.standby and self.initial_peers is None:
            raise ValueError("--standby has no run to follow; pass --initial_peers with the coordinator's address")
        if not (self.has_rounds_that_end or self.standby):
            raise ValueError(
                "target_batch_size is missing; pass --target_batch_size with the samples in one step, "
                "or --window_seconds with its length"
            )
        if self.client_mode:
            raise ValueError("trainers could not dial a coordinator in client_mode; use it only with --monitor_only")
        if not self.store_checkpoints and (self.hub_repo or self.repo_path):
            raise ValueError("hub_repo and repo_path publish checkpoints; turn store_checkpoints on, or leave them out")
        return self

    def run_settings(self) -> RunSettings:
        settings = self._select(RunSettings)
        if self.window_blocks is not None and self.window_seconds is None:
            settings = settings.model_copy(update={"window_seconds": BLOCK_SECONDS * self.window_blocks})
        if "dense_interval" in self.traits.reads and self.dense_interval is None and self.store_checkpoints:
            return settings.model_copy(update={"dense_interval": self.save_checkpoint_step_interval})
        return settings

    def peer_settings(self) -> PeerSettings:
        return self._select(PeerSettings)

    def in_rounds_of(self, run: RunSettings) -> Self:
        """Return these settings with intervals that count the run's steps."""
        return self


class ExpectedPeers(Settings):
    """What `strategy: auto` and `hivetrain plan` assume."""

    expected_peers: int | None = Field(default=None, gt=0, le=10_000, description="auto: how many peers will train.")
    expected_mbps: float | None = Field(default=None, ge=0.01, le=1e6, description="auto: each peer's link in Mbit/s.")
    expected_upload_mbps: float | None = Field(
        default=None, ge=0.01, le=1e6, description="auto: each peer's upload, if it differs from --expected_mbps."
    )
    expected_clients: int | None = Field(default=None, ge=0, description="auto: how many peers are behind NAT.")
    expected_tflops: float | None = Field(
        default=None, ge=1e-6, le=1e6, description="auto: the TFLOP/s that one peer sustains in training."
    )


class CoordinatorArguments(CoordinatorSettings, ExpectedPeers, FollowerSettings, LogFileSettings, JobSettings):
    """Found a run, or resume one, and track, checkpoint and publish it."""

    _is_auto: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _note_auto(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Until a strategy is chosen, the config is read as one machine's recipe, which is that of `gradients`."""
        if not isinstance(values, Mapping) or str(values.get("strategy")).lower() != AUTO:
            return validate(values)
        arguments = validate({name: value for name, value in values.items() if name != "strategy"})
        for name in (*StrategySettings.model_fields, "overlap", "window_blocks"):
            if getattr(arguments, name) != cls.model_fields[name].default:
                raise ValueError(f"strategy: auto decides {name}; leave it out, or name a strategy")
        arguments._is_auto = True
        return arguments

    def in_rounds_of(self, run: RunSettings) -> Self:
        """A standby with the founder's config of `strategy: auto` learns here how large the rounds became."""
        sizes = (run.target_batch_size, self.target_batch_size), (run.window_seconds, self.window_seconds)
        factor = next((theirs / own for theirs, own in sizes if self._is_auto and theirs and own), 1)
        intervals = {name: getattr(self, name) for name in ("save_checkpoint_step_interval", "eval_interval")}
        return self.model_copy(update={name: max(1, round(each / factor)) for name, each in intervals.items() if each})

    @property
    def chooses_strategy(self) -> bool:
        """Whether `strategy: auto` is yet to be replaced. A standby or a monitor takes the run's strategy."""
        return self._is_auto and not (self.standby or self.monitor_only)

    @model_validator(mode="after")
    def _check_job(self) -> Self:
        if self.monitor_only or self.standby:
            return self
        self.require_model()
        self.require_only_its_tasks_settings()
        if self.task == "grpo" and self.netuid is not None:
            raise ValueError("a subnet pays for verified work, and a validator cannot check grpo; choose another task")
        gets_a_validator = self.is_public and "validators" not in self.model_fields_set
        if self.task == "grpo" and (self.is_validated or gets_a_validator):
            raise ValueError(
                "a validator cannot check grpo, since other hardware samples other completions; "
                "set validators to none, and admit only people whom you trust"
            )
        if self.expected_peers is not None and max(self.min_peers, self.expected_clients or 0) > self.expected_peers:
            raise ValueError(
                "min_peers and expected_clients count some of the expected_peers; raise that, or lower them"
            )
        if self.repo_path and isinstance(self.model, str) and self.repo_path.resolve() == Path(self.model).resolve():
            raise ValueError("repo_path would replace the weights that the run starts from; name another folder")
        if self.warmup_tokens and self.run_settings().tokens_per_sample is None:
            raise ValueError("warmup_tokens needs to know how many tokens a sample has; set tokens_per_sample")
        if self.max_tokens and self.run_settings().tokens_per_sample is None:
            raise ValueError("max_tokens needs to know how many tokens a sample has; set tokens_per_sample")
        if self.samples_per_epoch is not None:
            raise ValueError("samples_per_epoch is for a loop of your own, and a task counts its own; leave it out")
        return self

    def run_settings(self) -> RunSettings:
        settings = super().run_settings()
        if self.task in TEXT_TASKS and settings.tokens_per_sample is None:
            return settings.model_copy(update={"tokens_per_sample": self.sequence_length})
        return settings

    def job_settings(self) -> JobSettings:
        return self._select(JobSettings)


class BaselineArguments(CacheSettings, HardwareSettings, CoordinatorArguments):
    """Train a config alone, with no network, to compare a run with."""


class DemoArguments(BaselineArguments):
    """Train a small model with a coordinator and a few trainers, all on this machine."""

    default_config: ClassVar[str | None] = "tiny"

    peers: int = Field(default=3, gt=0, le=64, description="How many trainers to start.")
    host_maddrs: list[str] = Field(default=[LOOPBACK], description="Addresses for the coordinator to listen on.")
    output_dir: Path | None = Field(  # type: ignore[assignment]
        default=None, description="Holds the metrics and checkpoints; by default, a new folder under runs/."
    )

    @model_validator(mode="after")
    def _check_demo(self) -> Self:
        if self.monitor_only or self.standby or self.initial_peers:
            raise ValueError("the demo founds a run of its own; leave out monitor_only, standby and initial_peers")
        if self.admission in ("listed", "invite") or self.invite or self.founder:
            raise ValueError("the demo's trainers are new each time; leave out admission, invite and founder")
        if self.netuid is not None:
            raise ValueError("the demo's trainers have no hotkeys; leave out netuid")
        if self.min_peers > self.peers:
            raise ValueError(f"the run would wait for {self.min_peers} trainers of {self.peers}; raise --peers")
        return self


class PrepareArguments(Arguments, DataSettings):
    """Tokenise a corpus once, into shards that a coordinator serves and trainers fetch."""

    output_dir: Path = Field(description="The folder for the shards. Give it to the coordinator as --data.")

    @field_validator("output_dir")
    @classmethod
    def _check_output_dir(cls, value: Path) -> Path | None:
        return check_folder(value)
