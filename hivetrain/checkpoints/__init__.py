"""Checkpoints: their format, the folder that keeps them, and their copies on disk and on the Hub."""
