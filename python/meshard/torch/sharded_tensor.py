"""A tensor of which each rank keeps a piece: a parameter, its gradient, or an optimizer's state."""

import copy
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    MetadataIndex,
    TensorProperties,
)
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.optim.optimizer import _foreach_supported_types as optimizer_foreach_types
from torch.utils._foreach_utils import _foreach_supported_types as clipping_foreach_types

from meshard import _core
from meshard._core import Box, Group
from meshard.errors import Error


@dataclass(frozen=True)
class Sharding:
    """Which run of a tensor's flattened elements this rank keeps.

    Ranks must agree on whether two tensors are sharded alike, so only `key` is compared. It is the
    same on all ranks, and determines every rank's run.
    """

    key: Hashable
    group: Group = field(compare=False)
    shape: torch.Size = field(compare=False)
    offset: int = field(compare=False)
    count: int = field(compare=False)

    def piece_of(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.expand(self.shape).reshape(-1)[self.offset : self.offset + self.count]

    def gather(self, piece: torch.Tensor) -> torch.Tensor:
        """Collective."""
        whole = piece.new_empty(self.shape)
        counts = self.group.receive_counts([self.count] * self.group.size)
        self.group.all_gather(piece.contiguous(), whole.view(-1), counts=counts)
        return whole

    def boxes(self) -> list[Box]:
        return _core.boxes_of_range(self.shape, self.offset, self.count) if self.count else []

    def __deepcopy__(self, _memo: object) -> "Sharding":
        return self


class _Distributed(torch.Tensor):
    """Has a shape and a dtype, but no memory. sharded_ops.py runs its operations."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(
        cls,
        op: torch._ops.OpOverload,
        _types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        return sharded_ops.dispatch(op, args, kwargs or {})

    def full_tensor(self) -> torch.Tensor:
        """Collective. A copy of the whole tensor, without a gradient's history."""
        raise NotImplementedError

    def _refuse(self, action: str) -> NoReturn:
        raise Error(
            f"a sharded tensor cannot be {action}, since this rank has only a piece of it; call "
            "its full_tensor() on all ranks, or save the model with meshard.save or "
            "meshard.torch.save_pretrained",
            "misuse",
        )

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        self._refuse("pickled")

    def numpy(self, **_options: object) -> NoReturn:
        self._refuse("turned into a NumPy array")

    def storage(self) -> NoReturn:
        self._refuse("read as raw memory")

    def tolist(self) -> NoReturn:
        self._refuse("turned into a list")


class ShardedTensor(_Distributed):
    """It has the shape of the whole tensor, and PyTorch's operations give the whole's results.

    Element-wise operations work on this rank's piece, and norms add one number among the ranks.
    Any other operation gathers the tensor first. So all ranks must run the same operations.
    """

    piece: torch.Tensor
    sharding: Sharding

    def __new__(cls, piece: torch.Tensor, sharding: Sharding) -> "ShardedTensor":
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, sharding.shape, dtype=piece.dtype, device=piece.device
        )
        tensor.piece = piece
        tensor.sharding = sharding
        return tensor

    def watch_writes(self, callback: Callable[[], None]) -> None:
        """It is called before each operation that changes the piece, through any alias."""
        self.piece._meshard_before_write = callback

    def announce_write(self) -> None:
        if callback := getattr(self.piece, "_meshard_before_write", None):
            callback()

    def to_local(self) -> torch.Tensor:
        """This rank's piece, without a copy: a run of the flattened tensor, which may be empty."""
        return self.piece

    def full_tensor(self) -> torch.Tensor:
        """Collective. A copy of the whole tensor, without a gradient's history."""
        return self.sharding.gather(self.piece)

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        """The piece's memory belongs to the model, so this copies the values."""
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise Error(
                "a sharded tensor cannot change its shape, dtype or device; convert the module "
                "before fully_shard",
                "misuse",
            )
        self.detach().copy_(value.detach())

    def __repr__(self, **_options: object) -> str:
        first, count = self.sharding.offset, self.sharding.count
        return f"ShardedTensor(shape={tuple(self.shape)}, [{first}:{first + count}]={self.piece})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        twin = ShardedTensor(self.piece.clone(), self.sharding).requires_grad_(self.requires_grad)
        twin.grad = copy.deepcopy(self.grad, memo) if self.is_leaf else None
        return twin

    # The three methods through which torch.distributed.checkpoint reads and writes the piece.

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        boxes = self.sharding.boxes() if self.numel() else [Box([0] * self.dim(), self.shape)]
        return [ChunkStorageMetadata(torch.Size(b.offset), torch.Size(b.shape)) for b in boxes]

    def __create_write_items__(self, name: str, _tensor: object) -> list[WriteItem]:
        properties = TensorProperties.create_from_tensor(self.piece)
        return [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, properties, self.shape),
            )
            for chunk in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> torch.Tensor:
        chunks = self.__create_chunk_list__()
        parts = self.piece.split([chunk.sizes.numel() for chunk in chunks])
        found = [chunk.offsets for chunk in chunks].index(index.offset)
        return parts[found].view(chunks[found].sizes)


class ShardedView(_Distributed):
    """A slice or another view of a ShardedTensor. Each use gathers that tensor anew."""

    source: ShardedTensor
    select_from: Callable[[torch.Tensor], torch.Tensor]
    """Takes the view of a whole tensor."""

    def __new__(
        cls, source: ShardedTensor, select: Callable[[torch.Tensor], torch.Tensor]
    ) -> "ShardedView":
        like = select(torch.empty(source.shape, dtype=source.dtype, device="meta"))
        view = torch.Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=source.device,
        )
        view.source = source
        view.select_from = select
        return view

    def full_tensor(self) -> torch.Tensor:
        return self.select_from(self.source.full_tensor())

    def __repr__(self, **_options: object) -> str:
        return f"ShardedView(shape={tuple(self.shape)}); full_tensor() gives its values"


# Optimizers and clipping then make one call for a whole list of tensors.
for _types in (optimizer_foreach_types, clipping_foreach_types):
    _types.append(ShardedTensor)

from meshard.torch import sharded_ops  # noqa: E402 - the two modules need each other
