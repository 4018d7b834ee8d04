"""The arguments of the commands that say what to expect."""

from hivetrain.config.arguments import Arguments


class PlanArguments(Arguments):
    """Predict a config's traffic, round time and memory under each strategy."""


class DoctorArguments(Arguments):
    """Check that this machine can take part in a run, and say what it would contribute."""
