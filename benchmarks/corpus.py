"""The text on which losses are reported. No recipe was tuned on it."""

import atexit
import functools
import gzip
import tempfile
from pathlib import Path

# Where Debian's dict-gcide puts it.
GCIDE = Path("/usr/share/dictd/gcide.dict.dz")
_BYTES = 12_000_000


@functools.cache
def reporting_corpus() -> str:
    """Return the path of a plain text file, which lasts as long as this process."""
    atexit.register((folder := tempfile.TemporaryDirectory()).cleanup)
    with gzip.open(GCIDE) as packed:
        (path := Path(folder.name, "gcide.txt")).write_text(packed.read(_BYTES).decode("ascii", errors="ignore"))
    return str(path)
