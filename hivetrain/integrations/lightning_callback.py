"""A Lightning callback that makes its trainer a peer, whichever devices and strategy it has."""

from typing import Any

from hivetrain import extras
from hivetrain.errors import ConfigError
from hivetrain.optimizer import CollaborativeOptimizer

extras.require("lightning", "CollaborativeCallback")

from lightning.pytorch import Callback, LightningModule, Trainer, strategies  # noqa: E402

from hivetrain.integrations.lightning import PeerMixin  # noqa: E402
from hivetrain.integrations.ranks.lightning import DeepSpeedMixin, RanksMixin, ShardedMixin  # noqa: E402

# A subclass comes before its base.
_MIXINS: dict[type, type[PeerMixin] | None] = {
    strategies.XLAStrategy: None,
    strategies.SingleDeviceXLAStrategy: None,
    strategies.DeepSpeedStrategy: DeepSpeedMixin,
    strategies.DDPStrategy: RanksMixin,
    strategies.FSDPStrategy: ShardedMixin,
    strategies.ModelParallelStrategy: ShardedMixin,
    strategies.SingleDeviceStrategy: PeerMixin,
}


class CollaborativeCallback(Callback):
    """Takes `CollaborativeOptimizer`'s settings. All of the trainer's ranks are one peer, and its steps are the run's.

    A founder's `max_steps` and `gradient_clip_val` become the run's, unless the settings name them.
    """

    def __init__(self, **settings: Any) -> None:
        self._settings = settings
        self._strategy: PeerMixin | None = None

    @property
    def peer(self) -> CollaborativeOptimizer | None:
        """The `CollaborativeOptimizer`, on rank 0 while the trainer fits."""
        return None if self._strategy is None else self._strategy.peer

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Add a mixin to the strategy's class until the fit ends, since no callback can take over a step."""
        if stage != "fit":
            return
        strategy: Any = trainer.strategy
        original = type(strategy)
        if isinstance(strategy, PeerMixin):
            raise ConfigError("a trainer is one peer; give it one CollaborativeCallback, and no CollaborativeStrategy")
        if (mixin := next((each for kind, each in _MIXINS.items() if isinstance(strategy, kind)), None)) is None:
            raise ConfigError(f"a run cannot use {original.__name__}; choose one device, DDP, FSDP or DeepSpeed")

        def teardown(_: object) -> None:
            try:
                mixin.teardown(strategy)
            finally:
                strategy.__class__, self._strategy = original, None

        strategy.__class__ = type(original.__name__, (mixin, original), {"teardown": teardown})
        strategy.collaborate(self._settings)
        self._strategy = strategy
