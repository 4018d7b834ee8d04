"""Sends a round's parts to their reducers, averages them, and collects the means."""
