"""Runs the real swarm code on a virtual clock and an in-memory network, under seeded faults."""
