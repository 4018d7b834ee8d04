"""Checks that peers did the work that they claim, and reports to the leader."""
