"""The live, read-only page of a run, with its JSON API and Prometheus metrics."""
