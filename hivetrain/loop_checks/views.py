"""Shows a loop the model's own parameters where the inner optimizer holds their fp32 masters.

`GradScaler` and Lightning find gradients through `param_groups`, and a master has none until the run steps.
"""

from collections.abc import Iterator, MutableMapping
from typing import Any, cast

import torch

from hivetrain.replica.replica import Replica


def param_groups_of(replica: Replica) -> list[dict[str, Any]]:
    workings = {id(each.master): each.working for each in replica.parameters if each.master is not each.working}
    return groups_showing(replica.optimizer.param_groups, workings)


def groups_showing(groups: list[dict[str, Any]], shown: dict[int, torch.Tensor]) -> list[dict[str, Any]]:
    """Return views of the groups, in which `shown` stand in for the parameters whose ids are their keys."""
    return [cast(dict[str, Any], _Group(group, shown)) for group in groups] if shown else groups


def state_of(replica: Replica) -> dict[torch.Tensor, Any]:
    has_masters = any(each.master is not each.working for each in replica.parameters)
    return cast(dict[torch.Tensor, Any], _State(replica)) if has_masters else replica.optimizer.state


class _Group(MutableMapping[str, Any]):
    def __init__(self, group: dict[str, Any], workings: dict[int, torch.Tensor]) -> None:
        self._group, self._workings = group, workings

    def __getitem__(self, key: str) -> Any:
        value = self._group[key]
        return tuple(self._workings.get(id(held), held) for held in value) if key == "params" else value

    def __setitem__(self, key: str, value: Any) -> None:
        self._group[key] = value

    def __delitem__(self, key: str) -> None:
        del self._group[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._group)

    def __len__(self) -> int:
        return len(self._group)


class _State(MutableMapping[torch.Tensor, Any]):
    def __init__(self, replica: Replica) -> None:
        self._state = replica.optimizer.state
        self._masters = {each.working: each.master for each in replica.parameters}

    def __getitem__(self, parameter: torch.Tensor) -> Any:
        return self._state[self._masters.get(parameter, parameter)]

    def __setitem__(self, parameter: torch.Tensor, value: Any) -> None:
        self._state[self._masters.get(parameter, parameter)] = value

    def __delitem__(self, parameter: torch.Tensor) -> None:
        del self._state[self._masters.get(parameter, parameter)]

    def __contains__(self, parameter: Any) -> bool:
        return self._masters.get(parameter, parameter) in self._state

    def __iter__(self) -> Iterator[torch.Tensor]:
        return (working for working, master in self._masters.items() if master in self._state)

    def __len__(self) -> int:
        return len(self._state)
