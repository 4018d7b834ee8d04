"""`hivetrain plan`: predicts a config's traffic, round time and memory before a run starts."""
