"""Files as people save them give the tokens of clean ones, or a message with the place and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma

import pyarrow
import pytest

from hivetrain.config.data import DataSettings
from hivetrain.data.sharding import TextReader, shard_corpus
from hivetrain.data.shards import Shard, shard_path
from hivetrain.data.sources import find_sources
from hivetrain.data.tokenizers import TokenizerSpec
from hivetrain.data.unpacking import zstd
from hivetrain.errors import ConfigError
from tests.support.dataset_hub import parquet

TEXTS = ["Bees dance, and the caf\xe9 sells their honey", 'A "waggle"; it means\nfar away', "Smoke calms them"] * 4
CLEAN = "".join(f"{text}\n" for text in TEXTS)


def as_csv(header=("id", "text"), **options):
    rows = [[number, text][-len(header) :] for number, text in enumerate(TEXTS)]
    csv.writer(file := io.StringIO(), lineterminator="\n", **options).writerows([header, *rows])
    return file.getvalue()


def as_jsonl(key="text"):
    return "".join(json.dumps({"id": 1, key: text}, ensure_ascii=False) + "\n" for text in TEXTS)


@pytest.fixture
def split(tmp_path):
    """The text that is trained on, and the text that is held out."""

    def texts_of(files, data=None, eval_data=None, **settings):
        for name, content in files.items():
            (path := tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        names = [next(iter(files))] if data is None else data if isinstance(data, list) else [data]
        paths = {
            "data": [tmp_path / "in" / name for name in names],
            "eval_data": eval_data and tmp_path / "in" / eval_data,
        }
        parsed = DataSettings.parse(paths | settings)
        index = shard_corpus(
            find_sources(parsed, tmp_path), parsed, TextReader(parsed, TokenizerSpec()), tmp_path / "out"
        )
        groups = (
            [Shard(shard_path(tmp_path / "out", ref)) for ref in refs] for refs in (index.shards, [index.held_out])
        )
        return tuple(b"".join(bytes(s.read(0, s.size).tolist()) for s in shards) for shards in groups)

    return texts_of


@pytest.fixture
def read(split):
    return lambda *files, **settings: b"".join(split(*files, **settings)).decode()


FORMATS = {
    "a.txt": CLEAN,
    "a.jsonl": as_jsonl(),
    "a.csv": as_csv(),
    "a.json": json.dumps([{"text": t} for t in TEXTS], indent=2, ensure_ascii=False) + "\n",
}
SAVINGS = {
    "plain": str.encode,
    "mark": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "no last line break": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode("utf-16")),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


@pytest.mark.parametrize("saving", SAVINGS)
@pytest.mark.parametrize("name", FORMATS)
def test_however_it_was_saved(read, name, saving):
    # A line break in a table's cell arrives as it was saved.
    inner = {"crlf": "\r\n", "utf-16": "\r\n", "cr": "\r"}.get(saving, "\n") if name == "a.csv" else "\n"
    assert read({name: SAVINGS[saving](FORMATS[name])}) == CLEAN.replace("means\n", f"means{inner}")


LAYOUTS = {
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "quoted.csv": as_csv(quoting=csv.QUOTE_ALL),
    "one-column.csv": as_csv(header=("text",)),
    "capital.CSV": as_csv(header=("Id", " Text ")),
    "titled.csv": "My corpus, exported\n\n" + as_csv(),
    "title-like-the-column.csv": "Text,\nText\n" + as_csv(),
    "hinted.csv": "sep=;\n" + as_csv(delimiter=";"),
    "blank-rows.csv": as_csv().replace("\n3,", "\n\n,\n3,") + ",\n\n",
    "capital.jsonl": as_jsonl("Text"),
    "blank-rows.jsonl.gz": gzip.compress(as_jsonl().replace("}\n", "}\n \n").encode()),
    "one-line.json": json.dumps([{"id": [[1]], "text": text} for text in TEXTS]),
    "strings.json": "\n " + json.dumps([*TEXTS, None]),
    "dump.zst": zstd.compress(as_jsonl().encode()),
    "long-window.jsonl.zst": b"\x28\xb5\x2f\xfd\x00\xa8"
    + (len(as_jsonl().encode()) << 3 | 1).to_bytes(3, "little")
    + as_jsonl().encode(),
    "frames.jsonl.zst": b"".join(
        b"P*M\x18\x01\0\0\0!" + zstd.compress(each.encode()) for each in as_jsonl().splitlines(True)
    ),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in as_jsonl().splitlines(True)),
    "groups.parquet": parquet({"id": range(13), "Text": [*TEXTS, None]}, row_group_size=5),
    "no-suffix": parquet({"text": TEXTS}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_however_it_is_laid_out(read, name):
    assert read({name: LAYOUTS[name]}) == CLEAN


@pytest.mark.parametrize("data", ["", "**/*.txt"])
def test_a_folder_or_a_glob_is_read_in_the_order_of_its_names(read, data):
    files = {"b/c.txt": "third", "b/a.txt": "second\n", "a.txt": "first", ".git/x.txt": "no", "photo.png": b"\0"}
    assert read(files, data) == "first\nsecond\nthird\n"


def test_a_linked_folder_is_read_once(read, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere" / "b.txt").write_text("second")
    (tmp_path / "elsewhere" / "loop").symlink_to(tmp_path / "in")
    (tmp_path / "in" / "more").symlink_to(tmp_path / "elsewhere")
    assert read({"a.txt": "first"}, "") == "first\nsecond\n"


def test_quotes_in_a_plain_tsv_are_text(read):
    texts = ['"Hello', 'a 5" disk', 'bye"', '"Hello," she said', '"last']
    assert read({"a.tsv": "id\ttext\n" + "".join(f"1\t{text}\n" for text in texts)}).splitlines() == texts


@pytest.mark.parametrize("name", ["a.csv", "a.tsv", "a.jsonl", "a.json", "a.parquet"])
def test_a_cell_arrives_unchanged(read, name):
    texts = ["  if x:\r\n\ty\n", " bare \n", 'NA, "null"\r\r\n', "a\ufeffb\u2028\n"]
    csv.writer(table := io.StringIO(), delimiter="\t" if name == "a.tsv" else ",").writerows(
        enumerate(["text", *texts])
    )
    content = {
        "a.jsonl": "\n".join(map(json.dumps, texts)),
        "a.json": json.dumps(texts),
        "a.parquet": parquet({"text": texts}),
    }
    assert read({name: content.get(name, table.getvalue())}) == "".join(texts)


def test_spaces_around_a_bare_cell_stay(read):
    assert read({"a.csv": "id,text\n2, bare \n"}) == " bare \n"


LEGACY = {
    "cp1250": "Pszczoły tańczą, żeby powiedzieć innym, gdzie rosną kwiaty i skąd wziąć świeży pyłek.\n",
    "cp1254": "Arılar çiçeklerin nerede olduğunu göstermek için dans eder ve kışın kovanda yaşar.\n",  # noqa: RUF001
    "cp1251": "Пчёлы танцуют, чтобы показать дорогу.\n",
}


@pytest.mark.parametrize("encoding", LEGACY)
def test_a_legacy_code_page_is_detected(read, encoding):
    assert read({"a.txt": (LEGACY[encoding] * 3).encode(encoding)}) == LEGACY[encoding] * 3


def test_the_encoding_setting_overrides_detection(read):
    assert read({"a.txt": b"\xe9\n"}, encoding="cp1253") == "\u03b9\n"


def test_utf8_that_begins_with_megabytes_of_ascii(read):
    text = "bees\n" * 1_000_000 + "caf\xe9\n"
    assert read({"a.txt": text}) == text


@pytest.mark.parametrize(
    ("files", "trained", "held_out"),
    [
        (["train.txt", "validation.txt", "test.txt", "README.md"], ["train.txt"], ["validation.txt"]),
        (["train/a.txt", "train/b.txt", "test/a.txt"], ["train/a.txt", "train/b.txt"], ["test/a.txt"]),
        (["wiki.train.txt", "wiki.dev.txt", "notes.txt"], ["wiki.train.txt"], ["wiki.dev.txt"]),
        (["contest.txt", "latest.txt", "test.txt"], ["contest.txt", "latest.txt"], ["test.txt"]),
    ],
)
def test_a_folder_is_split_as_datasets_splits_it(split, files, trained, held_out):
    assert [text.decode().split() for text in split({name: name for name in files}, "")] == [trained, held_out]


def test_a_folder_is_split_through_links_and_from_any_place(tmp_path, monkeypatch):
    for name in ("x/a.txt", "y/b.txt", "set/README.md", "set/test.py", "more/math.txt", "more/dev-chat.txt"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "set/train").symlink_to(tmp_path / "x")
    (tmp_path / "set/test").symlink_to(tmp_path / "y")
    monkeypatch.chdir(tmp_path / "x")

    def names(**settings):
        return [[source.name for source in each] for each in find_sources(DataSettings(**settings), tmp_path)]

    assert names(data="../set") == [["../set/train/a.txt"], ["../set/test/b.txt"]]
    assert names(data="../set", eval_data="../more")[1] == ["../more/dev-chat.txt", "../more/math.txt"]


def test_a_space_after_a_separator_is_text_unless_the_header_has_it_too(read):
    assert read({"a.csv": 'id, text\n1, "a, b"\n2, c\n'}) == "a, b\nc\n"
    assert read({"a.csv": "id,text\n1, a\n"}) == " a\n"


def test_several_files_are_read_once_each_and_eval_data_is_never_trained_on(split):
    files = {name: name for name in ("a.txt", "b.txt", "c.txt")}
    assert split(files, ["b.txt", "*.txt"], "c.txt") == (b"b.txt\na.txt\n", b"c.txt\n")


@pytest.mark.parametrize("sizes", [[50] * 100, [5] * 50 + [3000], [3000, 3000], [3000], [700] * 30])
def test_a_held_out_cut_never_falls_inside_a_record(split, sizes):
    texts = [f"<{'x' * size}>\n" for size in sizes]
    trained, held_out = split({"a.json": json.dumps(texts)}, shard_tokens=1024)
    assert trained + held_out == "".join(texts).encode() and trained.endswith(b">\n")
    assert bool(held_out) == (len(sizes) > 1)


def test_windows_1252_that_is_utf8_here_and_there_by_chance(read):
    text = "Die Bienen f\xfchren T\xe4nze auf, \xfcber die man sagt, sie seien \u201egro\xdf\u201c oder klein.\n"
    assert read({"a.txt": text.encode("cp1252")}) == text


def test_a_long_text_loses_nothing_between_blocks_pieces_and_shards(read):
    text = "\u4e16\u754c \U0001f41d\n" * 120_000 + "x" * 140_000 + "\n"
    assert read({"a.txt": text.replace("\n", "\r\n")}, shard_tokens=300_000) == text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", as_jsonl() + '{"text": "cut', "line 13: not valid JSON"),
        ("a.jsonl", as_jsonl("body"), r"line 1: no key 'text' among \['id', 'body'\]; set --text_column"),
        ("a.jsonl", '{"text": "a"}\n{"text": 5}\n', "line 2: 5 is not text"),
        ("a.json", '[{"text": "a"}, {"text": "cut', "after record 1: not valid JSON"),
        ("a.json", '[{"text": "a"}, {"body": "b"}]', "record 2: no key 'text'"),
        ("a.jsonl.zst", zstd.compress(as_jsonl().encode())[:-5], "damaged or cut short"),
        ("a.csv", as_csv(header=("id", "body")), "line 1: no header with a column 'text'"),
        ("a.csv", "id,text\n1,fine\n2,a comma, unquoted\n", "line 3: 3 cells, where the header has 2"),
        ("a.csv", 'id,text\n1,fine\n2,"never closed\n3,lost\n', "line 3: a stray or unclosed quote"),
        ("a.txt", CLEAN.encode("utf-16")[:-1], "not valid UTF-16 at .*--encoding"),
        ("a.txt.gz", gzip.compress(CLEAN.encode())[:-20], "damaged or cut short"),
        ("long.txt.gz", gzip.compress(b"Bees dance.\n" * 500_000)[:-20], "damaged or cut short"),
        ("a.parquet", parquet({"text": TEXTS})[:-20], "not whole, plain Parquet"),
        ("a.parquet", parquet({"body": TEXTS}), "no column 'text'"),
        ("a.csv", b"PK\x03\x04 a spreadsheet", "is binary"),
        ("a.csv", "id,text\n", "has no text"),
        ("a.csv", "type,body\nimage,A bee\ntext,Hello\n", "line 1: no header with a column 'text'"),
        ("a.csv", "text,id\nwhole,1\nThis is cut o", "line 3: 1 cells.*cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_what_cannot_be_read_is_named(read, name, content, message):
    with pytest.raises(ConfigError, match=message) as caught:
        read({name: content})
    assert name in str(caught.value) and str(caught.value).isprintable()
