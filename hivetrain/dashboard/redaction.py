"""Keeps secrets off the page, which anyone may be able to open."""

import re

from hivetrain.config.base import without_tokens


def redact(text: str) -> str:
    """An invitation's token or a join address may have been pasted into a name or a reason."""
    return re.sub(r"/secret/[^\s/]+", "/secret/SECRET", without_tokens(text))
