"""`hivetrain doctor`: checks whether a machine can take part in a run."""
