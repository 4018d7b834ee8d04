"""Drives the protocol over the network: rounds, reducing and state transfer."""
