"""Finds the files that `--data` and `--eval_data` name."""

import glob
import io
import logging
import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings, hub_name
from hivetrain.data.documents import format_of
from hivetrain.data.source import Source
from hivetrain.errors import ConfigError

logger = logging.getLogger(__name__)

# The subfolder of an output folder that holds a Hub data set's file while it is being read.
DOWNLOAD_FOLDER = ".download"
_HELD_OUT_SPLITS = ("validation", "valid", "dev", "test")
_HUB_CHOICES = ("data_revision", "data_config")


class Splits(NamedTuple):
    training: list[Source]
    # Empty if the held-out text is to be cut from the training text.
    held_out: list[Source]


def find_sources(settings: DataSettings, download_folder: Path) -> Splits:
    """Find the training and held-out files. Without `data`, train on the language reference that comes with Python."""
    found = [_splits_of(each, settings, download_folder) for each in settings.data or ()]
    training = [source for splits in found for source in splits[choose_split(splits, settings.data_split)]]
    held_out = [source for splits in found for source in splits.get(held_out_split(splits, settings.data_split), ())]
    if settings.eval_data:
        # The Hub revision and configuration describe `data`, so they do not apply to other `eval_data`.
        own = settings.model_copy(update={} if settings.eval_data == settings.data else dict.fromkeys(_HUB_CHOICES))
        found = [_splits_of(each, own, download_folder) for each in settings.eval_data]
        held_out = [source for each in found for source in each[held_out_split(each, "") or next(iter(each))]]
    # A file that is named twice is read once, and one that is evaluated on is never trained on.
    unique = {_identity(source): source for source in training}
    for source in held_out:
        unique.pop(_identity(source), None)
    if training and not unique:
        raise ConfigError("--eval_data names every file of --data; give it text that is not to be trained on")
    return Splits(list(unique.values()) or [_python_manual()], held_out)


def _identity(source: Source) -> tuple[str | None, str]:
    return source.origin, source.name if source.origin else os.path.realpath(source.name)


def choose_split(splits: Mapping[str, object], wanted: str) -> str:
    if wanted not in splits:
        raise ConfigError(f"the data has no split {quote(wanted)}; set --data_split to one of {quote([*splits])}")
    return wanted


def held_out_split(splits: Mapping[str, object], training: str) -> str:
    """Return the name of the split to evaluate on, or "" if there is none."""
    return next((split for split in _HELD_OUT_SPLITS if split in splits and split != training), "")


def _splits_of(data: str, settings: DataSettings, download_folder: Path) -> dict[str, list[Source]]:
    if hub_name(data):
        from hivetrain.data.hub import HubDataset

        return HubDataset(data, settings).sources(download_folder)
    if os.path.isdir(data):
        splits = _split_folder(Path(data), evaluates=data not in (settings.data or ()))
    else:
        found = [Path(data)] if os.path.exists(data) else sorted(map(Path, glob.glob(data, recursive=True)))
        # A file that the pattern itself names is wanted, whatever it is called.
        named = {path for path in found if not path.is_dir()}
        inside = {path for folder in found if folder.is_dir() for path in _files_in(folder)} - named
        splits = {settings.data_split: sorted([*named, *_with_text(inside)])}
    if not any(splits.values()):
        raise ConfigError(f"{quote(data)} holds no text, JSON, CSV or Parquet file; check the path")
    return {split: [_source(path) for path in paths] for split, paths in splits.items()}


def _split_folder(folder: Path, evaluates: bool) -> dict[str, list[Path]]:
    """Split a folder by file names, as `datasets` does. If none says "train", files in no other split are trained
    on.
    """
    from datasets.data_files import FILES_TO_IGNORE, DataFilesDict, get_data_patterns

    paths = _with_text({path for path in _files_in(folder) if path.name not in FILES_TO_IGNORE})
    split_of: dict[Path, str] = {}
    # Show `datasets` empty files of the same names, since it follows no links and would count non-text files.
    with tempfile.TemporaryDirectory() as names, suppress(FileNotFoundError):
        stand_ins = {Path(names, path.relative_to(folder)): path for path in paths}
        for each in stand_ins:
            each.parent.mkdir(parents=True, exist_ok=True)
            each.touch()
        for split, files in DataFilesDict.from_patterns(get_data_patterns(names), base_path=names).items():
            split_of |= {stand_ins[Path(file)]: str(split) for file in files}
    names_training = "train" in split_of.values()
    splits: dict[str, list[Path]] = {}
    for path in paths:
        split = "test" if evaluates and not names_training else split_of.get(path, "" if names_training else "train")
        splits.setdefault(split, []).append(path)
    if left_out := splits.pop("", ()):
        logger.warning("Left out %d files, such as %s, whose names show no split", len(left_out), quote(left_out[0]))
    return splits


def _with_text(paths: set[Path]) -> list[Path]:
    if skipped := sorted(path for path in paths if format_of(path.name) is None):
        logger.warning(
            "Left out %d of the folder's files, such as %s, whose names do not show text; name them with a glob",
            *(len(skipped), quote(skipped[0])),
        )
    return sorted(paths.difference(skipped))


def _files_in(folder: Path) -> Iterator[Path]:
    def refuse(error: OSError) -> None:
        raise ConfigError(f"cannot read {quote(error.filename)}: {error.strerror}; check its permissions")

    seen = set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = [name for name in sorted(folders) if not name.startswith(".") and name != "__MACOSX"]
        yield from (Path(parent, name) for name in names if not name.startswith((".", "~$")))


def _source(path: Path) -> Source:
    return Source(str(path), path.stat().st_size if path.exists() else 0, lambda: path.open("rb"))


def _python_manual() -> Source:
    try:
        from pydoc_data.topics import topics
    except ImportError:
        raise ConfigError("this Python has no pydoc_data, the default text; pass --data with a text file") from None
    text = "\n".join(topics[name] for name in sorted(topics)).encode()
    return Source("Python's manual", len(text), lambda: io.BufferedReader(io.BytesIO(text)))
