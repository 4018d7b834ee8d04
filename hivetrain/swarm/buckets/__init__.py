"""Moves a run's parts and history through object stores, within deadlines."""
