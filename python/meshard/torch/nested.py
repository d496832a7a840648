"""The tensors in a module's arguments and results.

PyTorch's pytree would do, but it does not look into dataclasses, which modules often return.
"""

import copy
import dataclasses
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], value: Any) -> Any:
    """A container in which no tensor changes is returned as it is, and not as a copy."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, PackedSequence):
        # Its batch sizes must stay on the CPU.
        data = function(value.data)
        return value if data is value.data else value.to(data.device)._replace(data=data)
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


def tensors_in(value: object, seen: set[int]) -> Iterator[torch.Tensor]:
    """Also those in the attributes of other objects, such as a probability distribution."""
    if isinstance(value, torch.Tensor):
        yield value
    elif id(value) not in seen and not callable(value) and not isinstance(value, ModuleType):
        seen.add(id(value))
        if isinstance(value, dict):
            members = list(value.values())
        elif isinstance(value, list | tuple):
            members = list(value)
        elif dataclasses.is_dataclass(value):
            members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
        else:
            members = list(getattr(value, "__dict__", {}).values())
        for member in members:
            yield from tensors_in(member, seen)
