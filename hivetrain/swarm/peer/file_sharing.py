"""The run's files, which any peer that has them serves by their hashes."""

import asyncio
import re
from collections.abc import Callable
from pathlib import Path

from hivetrain.errors import ConfigError, NetworkError, ProtocolError
from hivetrain.hashing import hash_files
from hivetrain.protocol.manifest import FileRef
from hivetrain.protocol.messages import Contact
from hivetrain.transport.interface import Transport
from hivetrain.transport.requests import download_file
from hivetrain.transport.runtime import Runtime


class SharedFiles:
    def __init__(self, runtime: Runtime, node: Callable[[], Transport], sources: Callable[[], list[Contact]]) -> None:
        self._runtime, self._node, self._sources = runtime, node, sources
        self._paths: dict[str, Path] = {}
        self._folders: list[tuple[Path, str]] = []

    def share(self, path: Path) -> FileRef:
        ref = FileRef(hash=hash_files(path), size=path.stat().st_size)
        self._paths[ref.hash] = path
        return ref

    def share_folder(self, folder: Path, suffix: str) -> None:
        """Serve every file in `folder`, now or later, whose name is its hash followed by `suffix`."""
        self._folders.append((folder, suffix))

    def path_of(self, file_hash: str) -> Path | None:
        if not re.fullmatch(r"[0-9a-f]{64}", file_hash):
            return None
        places = (self._paths.get(file_hash), *(folder / f"{file_hash}{suffix}" for folder, suffix in self._folders))
        return next((path for path in places if path is not None and path.is_file()), None)

    def fetch(
        self, ref: FileRef, path: Path, on_progress: Callable[[int], None] | None = None, time_limit: float = 0.0
    ) -> None:
        """Put the run's file at `path`, whole or not at all, and serve it from there.

        If no peer sends any of it, they are asked again for `time_limit` seconds.
        """
        if not (path.is_file() and hash_files(path) == ref.hash):
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                self._runtime.run(self._fetch(ref, path, on_progress or (lambda done: None), time_limit))
            except OSError as error:
                raise ConfigError(f"cannot write {path} ({error.strerror}); free space or change the folder") from None
        if (path.parent, path.suffix) not in self._folders:
            self._paths[ref.hash] = path

    async def _fetch(self, ref: FileRef, path: Path, progress: Callable[[int], None], time_limit: float) -> None:
        """Download into a partial file, which any peer's bytes can continue, even after a restart."""
        draft, failure, now = path.with_name(f".{path.name}.partial"), None, self._runtime.now
        draft.touch()
        to_resume = self._node().settings.join_timeout
        deadline = now() + max(time_limit, to_resume if draft.stat().st_size else 0)
        while True:
            for source in self._sources():
                had = draft.stat().st_size
                try:
                    await download_file(self._node(), source, ref, draft, progress)
                except (NetworkError, ProtocolError) as error:
                    failure = error
                    if draft.stat().st_size > had:
                        deadline = max(deadline, now() + to_resume)
                    continue
                if await self._runtime.loop.run_in_executor(self._runtime.disk, hash_files, draft) == ref.hash:
                    draft.replace(path)
                    return
                draft.write_bytes(b"")
                failure = ProtocolError(f"{source.peer} sent other bytes than the run names")
            if now() >= deadline:
                if not draft.stat().st_size:
                    draft.unlink()
                raise NetworkError(f"no peer could send the run's file {path.name} ({failure}); try again")
            await asyncio.sleep(0.5)
