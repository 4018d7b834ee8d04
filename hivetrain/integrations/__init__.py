"""Other libraries' training loops, as peers of a run."""
