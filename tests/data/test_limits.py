"""Files and flags that once took minutes or gigabytes, in a process whose memory is capped."""

import subprocess
import sys

import pytest

ALIASES = "task_options:\n  a: &a [x,x,x,x,x,x,x,x,x]\n" + "".join(
    f"  {name}: &{name} [{','.join([f'*{before}'] * 9)}]\n"
    for before, name in zip("abcdefghijk", "bcdefghijkl", strict=True)
)
DEEP = '{"a":' + "[" * 50_000 + "]" * 50_000 + "}"
CASES = {
    "field.tsv": ('id\ttext\n1\t"' + 'a ""b"" c ' * 3_000_000 + '"\n2\tlast\n', "read"),
    "returns.txt": ("a" + "\r" * 200_000 + "b", "read"),
    "returns.csv": ('text\n"a' + "\r" * 200_000 + 'b"\nc\n', "read"),
    "spaces.tsv": ("id\ttext\n1\ta" + " " * 200_000 + "b\n", "read"),
    "deep.json": (f"[{DEEP}]", "no key 'text'"),
    "deep.jsonl": (DEEP, "not valid JSON"),
    "aliases.yaml": (ALIASES, "more than 1,000,000 values"),
    "returns.yaml": ("seed: 1" + "\r" * 200_000 + "packing: no", "read"),
    "spaces.yaml": ("seed:" + " " * 200_000 + "1\n", "read"),
    "deep.yaml": (f"task_options: {DEEP}", "cannot be read"),
    "flag": (DEEP, "nested more than 32 deep"),
}
CHILD = """
import pathlib, resource, sys
from hivetrain.config.arguments import DemoArguments
from hivetrain.config.data import DataSettings
from hivetrain.config.sources import parse_arguments
from hivetrain.config.yaml_file import read_config
from hivetrain.data.prepared import prepare_folder
from hivetrain.errors import ConfigError

resource.setrlimit(resource.RLIMIT_DATA, (2 * 10**9, 2 * 10**9))
for path in map(pathlib.Path, sys.argv[1:]):
    try:
        if path.suffix == ".yaml":
            read_config(path)
        elif path.suffix:
            prepare_folder(DataSettings(data=path), path.with_name(f"{path.name}-shards"))
        else:
            parse_arguments(DemoArguments, [f"--task_options={path.read_text()}"])
        print("read")
    except ConfigError as error:
        print(error)
"""


@pytest.mark.timeout(200)
def test_each_is_read_or_refused_in_one_line(tmp_path):
    for name, (content, _) in CASES.items():
        (tmp_path / name).write_text(content, newline="")
    done = subprocess.run(
        [sys.executable, "-c", CHILD, *(tmp_path / name for name in CASES)], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    for line, (_, outcome) in zip(done.stdout.splitlines(), CASES.values(), strict=True):
        assert outcome in line and (outcome == "read") == (line == "read")
