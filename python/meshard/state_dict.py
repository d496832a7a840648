"""What a checkpoint holds."""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from meshard import _core
from meshard._core import Box, DistTensor, Group
from meshard.typing import Array


@dataclass(frozen=True)
class StateEntry:
    """One tensor, and the part of it that this rank holds."""

    name: str
    shape: Sequence[int]
    """Of the whole tensor."""
    boxes: Sequence[Box]
    """Where those of several ranks overlap, a save checks that their values are equal."""
    data: Array
    """The elements of the boxes: box after box, each row-major."""
    aliases: Sequence[str] = ()
    """The other names of a tied tensor. It is saved once, and loads from any of them."""
    is_trained: bool = False
    """A Series does not resume from a step in which such a tensor is not finite."""

    @classmethod
    def whole(cls, name: str, array: Array) -> "StateEntry":
        """The entry of an array that this rank holds whole."""
        shape = tuple(array.shape)
        return cls(name, shape, [Box([0] * len(shape), shape)], array)


class Stateful(ABC):
    """An object of yours with tensors to checkpoint. Its methods must not communicate."""

    @abstractmethod
    def state_entries(self) -> Iterable[StateEntry]:
        """The arrays that a save reads, and that a load writes."""

    def prepare_entries(self, is_stored: Callable[[str], bool]) -> None:  # noqa: B027
        """Comes before `state_entries` in a load, for state that is made only when needed."""

    def after_load(self) -> None:  # noqa: B027
        """Comes after a load has written the entries."""


class _WholeArray(Stateful):
    def __init__(self, name: str, array: Array) -> None:
        self._entry = StateEntry.whole(name, array)

    def state_entries(self) -> Iterable[StateEntry]:
        return [self._entry]


class StateDict(_core.StateDict):
    """Named tensors and extra state, in sections, for the ranks of a group to save and load.

    It refers to them and copies nothing. A section's name is made of letters, digits and
    underscores, and names its files: "model" is what transformers reads. Adding is local.
    """

    def __init__(self, group: Group) -> None:
        super().__init__(group)
        self.group = group
        self._owners: list[object] = []

    def _lend(self, owner: object) -> Any:  # noqa: ANN401
        """The extension gets weak references, so that a cycle through an owner can be collected."""
        self._owners.append(owner)
        return weakref.proxy(owner)

    def add(self, section: str, name: str, value: DistTensor | Array) -> None:
        """Add a DistTensor, or an array that is the same on all ranks, which a save checks."""
        if isinstance(value, DistTensor):
            self._add_tensor(section, name, value)
        elif hasattr(value, "shape"):
            self.add_owner(section, _WholeArray(name, value))
        else:
            raise TypeError(
                f"{name!r} is a {type(value).__name__}, but a load must be able to write to it; "
                "pass a DistTensor or an array, such as numpy.array(0) for a number"
            )

    def add_owner(self, section: str, owner: Stateful) -> None:
        """Add all tensors of an object that lists them anew for each save and load."""
        self._add_owner(section, self._lend(owner))

    def add_rows(
        self, section: str, name: str, get: Callable[[], Array], resize: Callable[[int], object]
    ) -> None:
        """Add an array of which each rank has any number of rows, such as particles.

        `get` returns the array. A load first calls `resize` with this rank's number of rows.
        """
        self._add_rows(section, name, self._lend(partial(get)), self._lend(partial(resize)))

    def add_extra(
        self,
        section: str,
        owner: str,
        get: Callable[[], bytes],
        set: Callable[[bytes], object],
        *,
        per_rank: bool = False,
        set_all: Callable[[dict[int, bytes]], object] | None = None,
    ) -> None:
        """Add bytes of any length, which must be the same on all ranks unless `per_rank`.

        If another number of ranks saved per-rank bytes, a load passes all of them to `set_all`.
        """
        getter, setter = self._lend(partial(get)), self._lend(partial(set))
        all_setter = set_all and self._lend(partial(set_all))
        self._add_extra(section, owner, getter, setter, per_rank, all_setter)
