"""The strategies, codecs and outer optimizers that this process can use, by name. docs/extending.md has an example.

A name is built in, was registered in this process, or is an entry point of an installed package. A run supplies only
names, and a name is never treated as a module, so a run cannot make a volunteer import code.

Built-in classes are listed by path and imported on first use, so that reading settings does not load torch.
"""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

from hivetrain.config.base import quote
from hivetrain.config.strategy_traits import BUILT_IN_STRATEGIES, StrategyTraits
from hivetrain.errors import ConfigError, MismatchError

_LONGEST_NAME = 64
_NAME = re.compile(rf"[a-z][a-z0-9_-]{{0,{_LONGEST_NAME - 1}}}")

C = TypeVar("C", bound=type)


class MissingNameError(MismatchError):
    """A run's settings name a strategy, a codec or an outer optimizer that this process does not have."""

    def __init__(self, registry: "Registry", name: str) -> None:
        super().__init__(
            f"the run uses the {registry.noun} {quote(name[:_LONGEST_NAME])}, which is not installed here; "
            "install or register it if you trust it, or upgrade hivetrain"
        )
        self.registry, self.name = registry, name


class Registry:
    """The classes that one setting can name."""

    def __init__(self, setting: str, noun: str, group: str, base: str, built_in: Mapping[str, str]) -> None:
        """`group` is that of the entry points. `base` and the values of `built_in` have the form `module:Class`."""
        self.setting, self.noun, self.built_in = setting, noun, built_in
        self._group, self._base = group, base
        self._classes: dict[str, type] = {}

    def __contains__(self, name: str) -> bool:
        """Whether the name is available. This imports nothing."""
        return name in self.built_in or name in self._classes or name in entry_points(group=self._group).names

    def names(self) -> list[str]:
        """Every name that this process can use, starting with the built-in ones."""
        added = {*self._classes, *entry_points(group=self._group).names} - self.built_in.keys()
        return [*self.built_in, *sorted(added)]

    def accepts(self, kind: object) -> bool:
        return isinstance(kind, type) and issubclass(kind, pkgutil.resolve_name(self._base))

    def add(self, name: str, kind: type) -> None:
        if not _NAME.fullmatch(name):
            raise ConfigError(f"{quote(name)} cannot name a {self.noun}; use lower-case letters, digits, _ and -")
        # A notebook defines its class anew each time that the cell is run.
        is_taken = name in self._classes and _path_of(self._classes[name]) != _path_of(kind)
        if is_taken or name in self.built_in:
            raise ConfigError(f"the {self.noun} {quote(name)} exists already; choose another name")
        self._classes[name] = self._checked(name, kind)

    def load(self, name: str) -> Any:
        """Return the class of that name, importing it if need be."""
        if name not in self._classes:
            path = self.built_in.get(name)
            self._classes[name] = pkgutil.resolve_name(path) if path else self._load_entry_point(name)
        return self._classes[name]

    def _load_entry_point(self, name: str) -> type:
        installed = entry_points(group=self._group)
        if name not in installed.names:
            raise ConfigError(f"There is no {self.setting} named {quote(name)}. Use one of: {', '.join(self.names())}.")
        try:
            found = installed[name].load()
        except (ImportError, AttributeError, SyntaxError) as error:
            raise ConfigError(f"cannot load the {self.noun} {quote(name)}: {error}; reinstall its package") from error
        return self._checked(name, found)

    def _checked(self, name: str, kind: Any) -> type:
        if not self.accepts(kind):
            raise ConfigError(f"the {self.noun} {quote(name)} is not a subclass of {self._base}; make it one")
        if inspect.isabstract(kind):
            raise ConfigError(f"the {self.noun} {quote(name)} has no {min(kind.__abstractmethods__)} method; add it")
        return kind


STRATEGIES = Registry(
    setting="strategy",
    noun="strategy",
    group="hivetrain.strategies",
    base="hivetrain.strategies.base:Strategy",
    built_in={name: path for name, (path, _) in BUILT_IN_STRATEGIES.items()},
)
CODECS = Registry(
    setting="compression",
    noun="codec",
    group="hivetrain.codecs",
    base="hivetrain.compression.codec:Codec",
    built_in={
        "none": "hivetrain.compression.cast:Fp32Codec",
        "fp16": "hivetrain.compression.blockwise:Fp16Codec",
        "bf16": "hivetrain.compression.cast:Bf16Codec",
        "int8": "hivetrain.compression.blockwise:Int8Codec",
        "int4": "hivetrain.compression.packed:Int4Codec",
        "ternary": "hivetrain.compression.packed:TernaryCodec",
    },
)
OUTER_OPTIMIZERS = Registry(
    setting="outer_optimizer",
    noun="outer optimizer",
    group="hivetrain.outer_optimizers",
    base="hivetrain.strategies.outer_optimizer:OuterOptimizer",
    built_in={"nesterov": "hivetrain.strategies.outer_optimizer:Nesterov"},
)
REGISTRIES = {registry.setting: registry for registry in (STRATEGIES, CODECS, OUTER_OPTIMIZERS)}


def register(name: str) -> Callable[[C], C]:
    """A class decorator that lets this process use a strategy, a codec or an outer optimizer under `name`."""
    if not isinstance(name, str):
        raise ConfigError('hivetrain.register takes a name; write @hivetrain.register("name") above the class')

    def add(kind: C) -> C:
        registry = next((each for each in REGISTRIES.values() if each.accepts(kind)), None)
        if registry is None:
            raise ConfigError(f"cannot register {quote(name)}; subclass hivetrain.LocalSteps, Codec or OuterOptimizer")
        registry.add(name, kind)
        return kind

    return add


def traits_of(strategy: str) -> StrategyTraits:
    """Return a strategy's traits. For a built-in one, this imports nothing."""
    if strategy in BUILT_IN_STRATEGIES:
        return BUILT_IN_STRATEGIES[strategy][1]
    return STRATEGIES.load(strategy).traits


def _path_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"
