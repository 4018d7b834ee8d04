"""The organiser's text."""

from pathlib import Path

from hivetrain.config.text_files import read_text
from hivetrain.errors import ConfigError


def load_text(path: Path | None) -> str:
    """The text in `path`, or without one the language reference that comes with Python."""
    if path is not None:
        return read_text(path)
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("this Python has no pydoc_data, the default text; pass --data with a text file") from None
    return "\n".join(topics[name] for name in sorted(topics))
