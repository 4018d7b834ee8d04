"""Keeps secrets off the page, which anyone may be able to open."""

from hivetrain.config.addresses import hiding_secrets
from hivetrain.config.base import without_tokens


def redact(text: str) -> str:
    """Hide invitation tokens and run secrets, which may have been pasted into a name or a reason."""
    return hiding_secrets(without_tokens(text))
