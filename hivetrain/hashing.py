"""The hash by which files are named and checked."""

from pathlib import Path

from blake3 import blake3


def hash_files(*paths: Path) -> str:
    """BLAKE3 of their bytes end to end. They are not mapped, since that would count as this process's memory."""
    hasher = blake3()
    for path in paths:
        with path.open("rb") as file:
            while block := file.read(1 << 20):
                hasher.update(block)
    return hasher.hexdigest()
