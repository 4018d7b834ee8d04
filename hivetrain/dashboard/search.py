"""Which peers a search finds. `static/search.js` does the same for a page whose coordinator has gone."""

import re
import unicodedata

# Readers cannot see these, so they do not type them.
_INVISIBLE = re.compile("[\u00ad\u061c\u180e\u200b-\u200f\u2060\ufe0f]")


def matches(search: str, name: str, peer: str, hotkey: str | None = None) -> bool:
    """Part of a name, id or hotkey finds a peer, and so does an id as it is shown, such as `trainer …a1B2c3`."""
    wanted = _folded(search)
    _, ellipsis, ending = wanted.rpartition("...")
    is_shortened_id = bool(ellipsis) and peer.lower().endswith(ending.strip())
    return is_shortened_id or wanted in _folded(name) or any(search.strip() in each for each in (peer, hotkey or ""))


def _folded(text: str) -> str:
    """NFKC turns a wide space or letter into the usual one, and an ellipsis into three dots."""
    return _INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold().strip()
