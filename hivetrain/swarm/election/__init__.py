"""Finds the leader, and takes over or hands over when it is lost."""
