"""The organiser's process: it leads the run, records its metrics and publishes its checkpoints."""
