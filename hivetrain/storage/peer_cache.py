"""The peers that were last seen in a run, kept on disk so that a restart can find it again."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path

from hivetrain.durable import replace_text
from hivetrain.protocol.messages import Contact

logger = logging.getLogger(__name__)

CACHE_VERSION = 1


class PeerCache:
    """The cache is only a shortcut, so a file that cannot be read or written is not an error."""

    def __init__(self, path: Path) -> None:
        self._path = path
        # The run's id, and the peers that it was joined through.
        self.genesis = ""
        self.entered_through: list[str] = []
        self.contacts: list[Contact] = []
        try:
            stored = json.loads(path.read_bytes())
            if stored["version"] <= CACHE_VERSION:
                self.contacts = [Contact.model_validate(member) for member in stored["members"]]
                self.genesis, self.entered_through = str(stored["genesis"]), list(map(str, stored["entered_through"]))
        except FileNotFoundError:
            pass
        except (OSError, ValueError, LookupError, TypeError):
            logger.warning("Cannot read %s, so the peers that it lists are forgotten", path)
            self.contacts = []

    def write(self, genesis: str, entered_through: Sequence[str], contacts: Sequence[Contact]) -> None:
        members = [contact.model_dump() for contact in contacts]
        fields = {"version": CACHE_VERSION, "genesis": genesis, "entered_through": entered_through, "members": members}
        try:
            replace_text(self._path, json.dumps(fields))
        except OSError as error:
            logger.warning("Cannot note the run's members in %s: %s", self._path, error.strerror)
