"""Drives the state machines of `hivetrain.protocol` through seeded schedules of faults: `python -m simulator`."""
