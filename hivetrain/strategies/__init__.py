"""What a member contributes to a round, and how a committed update is applied."""

from hivetrain.config.run import RunSettings
from hivetrain.strategies.base import Learner, Strategy, Work
from hivetrain.strategies.gradients import MeanGradient
from hivetrain.strategies.layout import codec_for, partition_for
from hivetrain.strategies.outer import LocalSteps

__all__ = ["Learner", "Strategy", "Work", "codec_for", "make_strategy", "partition_for"]


def make_strategy(settings: RunSettings, learner: Learner, trains: bool) -> Strategy:
    return (LocalSteps if settings.steps_locally else MeanGradient)(settings, learner, trains)
