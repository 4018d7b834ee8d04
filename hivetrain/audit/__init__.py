"""Checks what a coordinator has stored, and changes none of it."""
