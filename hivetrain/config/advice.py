"""The arguments of `hivetrain doctor`."""

from hivetrain.config.arguments import Arguments


class DoctorArguments(Arguments):
    """Check that this machine can take part in a run, and say what it would contribute."""
