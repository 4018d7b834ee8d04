"""One peer's copy of the model, the optimizer and the schedule. Nothing here uses the network."""
