"""Reads a YAML config into values, each with the place where it was written."""

import itertools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from hivetrain.config.base import quote, require_bounded
from hivetrain.config.text_files import read_text
from hivetrain.errors import ConfigError

_SHIPPED = Path(__file__).parents[1] / "configs"
CONFIG_VERSION = 1


class Entry(NamedTuple):
    """A setting as the user gave it. `label` says where, for messages."""

    name: str
    value: Any
    label: str


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, and reads 3e-4 and 064 as people mean them, where YAML 1.1 has a string and an octal."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen: dict[str, int] = {}
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"{quote(key.value)} is also set on line {seen[str(key.value)]}"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark, note="keep one of them")
            seen[str(key.value)] = key.start_mark.line + 1
        return super().construct_mapping(node, deep)


def _construct_int(loader: _Loader, node: Any) -> int:
    return int(node.value) if str(node.value).isdecimal() else loader.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _construct_int)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)[eE][-+]?\d+$"), None)


def find_config(name: str) -> Path:
    """A file, or else the name of a config that comes with hivetrain, such as `tiny` or `experts/bert`."""
    if (path := Path(name).expanduser()).is_file():
        return path
    shipped = {each.relative_to(_SHIPPED).with_suffix("").as_posix(): each for each in _SHIPPED.rglob("*.yaml")}
    if name in shipped:
        return shipped[name]
    if not path.exists() and (meant := name.removeprefix("configs/").removesuffix(".yaml")) in shipped:
        raise ConfigError(f"{quote(path.absolute())} does not exist; for hivetrain's own, pass --config {meant}")
    return path


def read_config(path: Path) -> list[Entry]:
    # YAML allows no tabs, and text that is copied from a web page is indented with no-break spaces.
    text = read_text(path).expandtabs().replace("\xa0", " ")
    try:
        entries = list(_entries(_Loader(text), path))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        advice = error.note or "mend the YAML on or before that line"
        raise ConfigError(f"{path}, line {line}: {error.problem}; {advice}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read: {str(error).splitlines()[0]}") from None
    for entry in entries:
        if entry.name == "version" and entry.value != str(CONFIG_VERSION):
            raise ConfigError(
                f"{entry.label}: this hivetrain reads version {CONFIG_VERSION}, not {quote(entry.value)}; "
                "upgrade hivetrain if the config is newer"
            )
    return [entry for entry in entries if entry.name != "version"]


def _children(node: yaml.Node) -> Iterable[yaml.Node]:
    if isinstance(node, yaml.MappingNode):
        return itertools.chain.from_iterable(node.value)
    return node.value if isinstance(node, yaml.SequenceNode) else ()


def _entries(loader: _Loader, path: Path) -> Iterator[Entry]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode):
        raise ConfigError(f"{path} has no settings; write one `name: value` a line, as in `max_steps: 100`")
    require_bounded(root, _children)
    typed = loader.construct_mapping(root, deep=True)
    for key, node in root.value:
        # Scalars stay text, like flags, so that the setting's type decides what `1.10` or `no` is.
        value = typed[loader.construct_object(key)]
        if isinstance(node, yaml.ScalarNode) and (value is not None or not node.value):
            value = node.value
        shown = key.value if key.value.isprintable() else quote(key.value)
        yield Entry(key.value.replace("-", "_"), value, f"{path}, line {key.start_mark.line + 1}: {shown}")
