"""What a member contributes to a round, and how a committed update is applied."""

from hivetrain.config.registry import STRATEGIES
from hivetrain.config.run import RunSettings
from hivetrain.strategies.base import Learner, Strategy, Work
from hivetrain.strategies.layout import codec_for, partition_for

__all__ = ["Learner", "Strategy", "Work", "codec_for", "make_strategy", "partition_for", "strategy_class"]


def strategy_class(settings: RunSettings) -> type[Strategy]:
    return STRATEGIES.load(settings.strategy)


def make_strategy(settings: RunSettings, learner: Learner, trains: bool) -> Strategy:
    return strategy_class(settings)(settings, learner, trains)
