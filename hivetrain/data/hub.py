"""Data sets on the Hugging Face Hub, at one commit, read a page at a time."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import HfApi, HfFileSystem
from huggingface_hub.errors import HfHubHTTPError

from hivetrain import extras
from hivetrain.config.base import quote
from hivetrain.config.data import DataSettings, hub_name
from hivetrain.data.documents import Reading, format_of, read_documents
from hivetrain.data.patience import PatientFile
from hivetrain.data.records import open_parquet
from hivetrain.data.sharding import HELD_OUT_PERCENT, most_held_out, reading_of
from hivetrain.data.shards import HubPages, Index, write_shard
from hivetrain.data.sources import Source
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.data.tokens import Encoder, Tokens
from hivetrain.durable import writing_to
from hivetrain.errors import ConfigError, HivetrainError, NetworkError

HELD_OUT_SPLITS = ("validation", "valid", "dev", "test")
_FILES_MEASURED = 8
_LARGEST_WHOLE_FILE = 64_000_000
_STREAM_BLOCK_BYTES = 1 << 22


@contextmanager
def asking_the_hub(repository: str, advice: str) -> Iterator[None]:
    """The Hub's libraries raise errors of many kinds. Those that waiting could cure become NetworkErrors."""
    try:
        yield
    except HivetrainError:
        raise
    except Exception as error:
        status = error.response.status_code if isinstance(error, HfHubHTTPError) else 0
        lasts = status in (400, 401, 403, 404) or isinstance(error, FileNotFoundError | ValueError | LookupError)
        cause = f"cannot read {quote(repository)} on the Hub: {quote(' '.join(str(error).split()))}"
        raise (ConfigError(f"{cause}; {advice}") if lasts else NetworkError(f"{cause}; try again")) from error


def _open(repository: str, revision: str, path: str, use_login: bool) -> BinaryIO:
    # Parquet asks for just the bytes that it needs, and reading ahead would fetch its other columns.
    options = {"cache_type": "none"} if format_of(path) == "parquet" else {"block_size": _STREAM_BLOCK_BYTES}
    hub = HfFileSystem(token=None if use_login else False)
    return hub.open(f"datasets/{repository}@{revision}/{path}", "rb", **options)


def read_page(pages: HubPages, number: int, encoder: Encoder, use_login: bool) -> Tokens:
    path, group = pages.files[number // pages.pages_a_file], number % pages.pages_a_file
    advice = "if it is gated or private, log in with `hf auth login` and pass --use_hub_login"
    with asking_the_hub(pages.repository, advice), _open(pages.repository, pages.revision, path, use_login) as file:
        reading = Reading(pages.text_column, pages.split_text)
        tokens = Tokens.join(encoder.encode(read_documents(file, path, reading, group)))
    is_the_first = number < pages.pages_a_file and group % pages.first_file_pages == 0
    return tokens.between(pages.held_out_tokens, len(tokens.ids)) if is_the_first else tokens


class HubDataset:
    """The organiser's side. `datasets` says which files make up each split."""

    def __init__(self, settings: DataSettings) -> None:
        extras.require("datasets", "a data set on the Hub")
        import datasets

        named = hub_name(settings.data or "")
        assert named is not None
        self._settings, self.name = settings, named.name
        with self.asking():
            self.revision = str(HfApi().dataset_info(self.name, revision=named.revision or settings.data_revision).sha)
            self.builder: Any = datasets.load_dataset_builder(self.name, settings.data_config, revision=self.revision)
        self._splits = {str(split): urls for split, urls in self.builder.config.data_files.items()}
        if settings.data_split not in self._splits:
            raise ConfigError(
                f"{self.name} has no split {quote(settings.data_split)}; "
                f"set --data_split to one of {quote([*self._splits])}"
            )
        others = (split for split in HELD_OUT_SPLITS if split != settings.data_split)
        self.held_out_split = next((split for split in others if split in self._splits), None)

    def asking(self) -> Any:
        return asking_the_hub(self.name, "check the name, --data_revision, --data_config and your access")

    def _files(self, split: str) -> list[str]:
        files = [url.partition(f"@{self.revision}/")[2] for url in self._splits[split]]
        if odd := [url for url, path in zip(self._splits[split], files, strict=True) if format_of(path) is None]:
            raise ConfigError(
                f"{quote(odd[0])} is not text, JSON Lines, CSV or Parquet; try --data_revision refs/convert/parquet"
            )
        return files

    def _open(self, path: str) -> BinaryIO:
        return _open(self.name, self.revision, path, use_login=True)

    def sources(self) -> list[Source]:
        """The whole training split."""
        with self.asking():
            sizes = HfFileSystem().sizes([str(url) for url in self._splits[self._settings.data_split]])
        files = zip(self._files(self._settings.data_split), sizes, strict=True)
        return [Source(path, size, functools.partial(self._open_patiently, path)) for path, size in files]

    def _open_patiently(self, path: str) -> Any:
        return PatientFile(functools.partial(self._open, path), self.asking)

    def index(self, tokenizer: TokenizerSpec, folder: Path) -> Index:
        """Reads the first page, to learn how large one is, and the tokens that are held out."""
        settings, encoder, files = self._settings, Encoder(tokenizer), self._files(self._settings.data_split)
        with self.asking():
            measured = files[:: -(-len(files) // _FILES_MEASURED)]
            counts = [max(1, self._count_pages(path)) for path in measured]
        pages_a_file = max(counts)
        place = {"repository": self.name, "revision": self.revision, "pages_a_file": pages_a_file}
        pages = HubPages.model_validate({**place, "files": files, **reading_of(settings)._asdict()})
        first = read_page(pages, 0, encoder, use_login=True)
        if not (size := len(first.ids)):
            raise ConfigError(f"{quote(files[0])} in {self.name} begins with no text; check --text_column")
        if self.held_out_split is not None:
            held_out = self._read_start(self._files(self.held_out_split)[0], encoder)
        else:
            share = size * len(files) * pages_a_file * HELD_OUT_PERCENT // 100
            held_out = first.between(0, min(share, size // 2, most_held_out(settings)))
            pages = pages.model_copy(update={"held_out_tokens": len(held_out.ids), "first_file_pages": counts[0]})
        with writing_to(folder):
            return Index(
                page_tokens=size,
                last_page_tokens=size,
                document_tokens=max(1.0, size / len(first.starts)),
                held_out=write_shard(held_out, folder),
                held_out_tokens=len(held_out.ids),
                hub=pages,
            )

    def _count_pages(self, path: str) -> int:
        with self._open(path) as file:
            if format_of(path) == "parquet":
                return int(open_parquet(file, path).num_row_groups)
            if (size := file.seek(0, os.SEEK_END)) > _LARGEST_WHOLE_FILE:
                raise ConfigError(
                    f"every trainer would have to hold all {size / 1e6:.0f} MB of {quote(path)} in {self.name}; "
                    "pass --data_revision refs/convert/parquet, or use `hivetrain prepare`"
                )
        return 1

    def _read_start(self, path: str, encoder: Encoder) -> Tokens:
        parts, wanted = [], most_held_out(self._settings)
        with self.asking(), self._open(path) as file:
            for part in encoder.encode(read_documents(file, path, reading_of(self._settings))):
                parts.append(part)
                if sum(len(each.ids) for each in parts) >= wanted:
                    break
        return Tokens.join(parts).between(0, wanted)
