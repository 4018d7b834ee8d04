"""The arguments of `hivetrain plan`."""

from hivetrain.config.arguments import Arguments


class PlanArguments(Arguments):
    """Predict a config's traffic, round time and memory under each strategy."""
