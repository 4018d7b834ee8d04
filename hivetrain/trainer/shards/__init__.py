"""A sharded peer. Each rank has its own rows of the weights, of the optimizer and of the strategy's state."""
