"""The leader's state machine, and the parts that it is made of."""
