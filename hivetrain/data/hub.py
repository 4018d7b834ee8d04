"""Data sets on the Hugging Face Hub, at one commit. `datasets` says which files make up each split."""

import functools
import io
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, RepoFile, hf_hub_download
from huggingface_hub.errors import HfHubHTTPError

from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings, hub_name
from hivetrain.data.documents import format_of
from hivetrain.data.order import draw
from hivetrain.data.source import Source
from hivetrain.errors import ConfigError, HivetrainError, NetworkError

# The Hub's own Parquet copy of a data set. It has no card, and its paths are CONFIG/SPLIT/0000.parquet.
_CONVERSION = "refs/convert/parquet"
_CONVERTED_FILE = re.compile(r"(?P<config>.+)/(?P<partial>partial[-/])?(?P<split>[^/]+?)(-part\d+)?/[^/]+\.parquet")


@contextmanager
def asking_the_hub(repository: str, advice: str) -> Iterator[None]:
    """Turn the Hub libraries' many errors into a ConfigError, or a NetworkError if waiting could help."""
    try:
        yield
    except HivetrainError:
        raise
    except Exception as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
        lasts = status in (400, 401, 403, 404) or isinstance(error, FileNotFoundError | ValueError | LookupError)
        cause = f"cannot read {quote(repository)} on the Hub: {quote(' '.join(str(error).split()))}"
        raise (ConfigError(f"{cause}; {advice}") if lasts else NetworkError(f"{cause}; try again")) from error


class HubDataset:
    def __init__(self, data: str, settings: DataSettings) -> None:
        named = hub_name(data)
        assert named is not None
        self.name, self._config, self._asked = (
            named.name,
            settings.data_config,
            named.revision or settings.data_revision,
        )
        with self.asking():
            self._commit = str(HfApi().dataset_info(self.name, revision=self._asked).sha)

    def asking(self) -> Any:
        return asking_the_hub(self.name, "check the name, --data_revision, --data_config and your access")

    def builder(self) -> Any:
        import datasets

        return datasets.load_dataset_builder(self.name, self._config, revision=self._commit)

    def sources(self, download_folder: Path) -> dict[str, list[Source]]:
        """Return the files of each split. They are shuffled, since a run may read only the first few."""
        with self.asking():
            tree = HfApi().list_repo_tree(self.name, repo_type="dataset", revision=self._commit, recursive=True)
            sizes = {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}
            is_converted = self._asked == _CONVERSION or all(map(_is_of_a_conversion, sizes))
            splits = self._converted_files(sizes) if is_converted else self._listed_files()
        origin = f"{self.name}@{self._commit}"
        return {
            split: [
                Source(path, sizes[path], functools.partial(self._open, path, download_folder), origin)
                for path in sorted(paths, key=draw)
            ]
            for split, paths in splits.items()
        }

    def _listed_files(self) -> dict[str, list[str]]:
        urls = self.builder().config.data_files
        splits = {str(split): [url.partition(f"@{self._commit}/")[2] for url in urls[split]] for split in urls}
        if odd := [path for paths in splits.values() for path in paths if format_of(path) is None]:
            raise ConfigError(f"{quote(odd[0])} is not text, JSON, CSV or Parquet; try --data_revision {_CONVERSION}")
        return splits

    def _converted_files(self, paths: dict[str, int]) -> dict[str, list[str]]:
        found = list(filter(None, map(_CONVERTED_FILE.fullmatch, paths)))
        configs = sorted({each["config"].removesuffix("/partial") for each in found})
        config = self._config or (configs[0] if len(configs) == 1 else "default")
        if config not in configs:
            raise ConfigError(f"{self.name} has the configurations {quote(configs)}; name one as --data_config")
        splits: dict[str, list[str]] = {}
        for each in found:
            if each["config"] == f"{config}/partial" or (each["config"] == config and each["partial"]):
                raise ConfigError(
                    f"the Hub has converted only the start of {self.name} to Parquet; leave --data_revision out"
                )
            if each["config"] == config:
                splits.setdefault(each["split"], []).append(each[0])
        return splits

    @contextmanager
    def _open(self, path: str, folder: Path) -> Iterator[io.BufferedReader]:
        """Download one file, and delete it after use. A failed download stays on disk, to be resumed at the next
        start.
        """
        with self.asking():
            local = hf_hub_download(self.name, path, repo_type="dataset", revision=self._commit, local_dir=folder)
        try:
            with open(local, "rb") as file:
                yield file
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _is_of_a_conversion(path: str) -> bool:
    """Whether a path looks like part of the Hub's Parquet conversion, which a run may have named by its commit."""
    return path == ".gitattributes" or bool(re.fullmatch(r"[^/]+/.+/\d{4}\.parquet", path))
