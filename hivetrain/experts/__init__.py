"""Peers with models of their own, which serve them to each other and learn whom to ask."""
