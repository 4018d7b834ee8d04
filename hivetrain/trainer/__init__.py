"""The volunteer's role: join a run and train on it."""
