"""Brings a joiner or a lagging member up to date, from other peers or from a bucket."""
