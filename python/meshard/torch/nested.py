"""The tensors in a module's arguments and results.

PyTorch's pytree would do, but it does not look into dataclasses, which modules often return.
"""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:  # noqa: ANN401
    """A container in which no tensor changes is returned as it is, and not as a copy."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return value._make(items) if hasattr(value, "_make") else type(value)(items)
    if isinstance(value, dict):
        members, assign = value, type(value).__setitem__
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = {f.name: getattr(value, f.name, None) for f in dataclasses.fields(value)}
        assign = object.__setattr__
    else:
        return value
    result = value
    for name, old in members.items():
        if (new := map_tensors(function, old)) is not old:
            result = copy.copy(value) if result is value else result
            assign(result, name, new)
    return result


def tensors_in(value: object) -> list[torch.Tensor]:
    found = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    map_tensors(note, value)
    return found
