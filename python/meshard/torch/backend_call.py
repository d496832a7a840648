"""One call of the backend: from PyTorch's tensors and options to those of a meshard group."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from meshard._core import Group, Request
from meshard.errors import Error
from meshard.torch.work import Work

_OPS = {
    int(ReduceOp.SUM): "sum",
    int(ReduceOp.AVG): "avg",
    int(ReduceOp.PRODUCT): "prod",
    int(ReduceOp.MIN): "min",
    int(ReduceOp.MAX): "max",
    int(ReduceOp.BAND): "bit_and",
    int(ReduceOp.BOR): "bit_or",
    int(ReduceOp.BXOR): "bit_xor",
}
_BOOL_OPS = {"sum": "logical_or", "max": "logical_or", "prod": "logical_and", "min": "logical_and"}


def reduction(op: ReduceOp, tensor: torch.Tensor) -> dict[str, Any]:
    """The keyword arguments of a group's reduction."""
    name = _OPS.get(int(op.op))
    if name is None:
        if op.op != ReduceOp.PREMUL_SUM:
            raise Error(f"the meshard backend has no {op.op}")
        return {"factor": float(op.__getstate__()[1])}
    return {"op": _BOOL_OPS.get(name, name) if tensor.dtype is torch.bool else name}


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.is_conj() and not tensor.is_neg()


def _memory_of(tensor: torch.Tensor) -> torch.Tensor:
    """Without its history, so that a copy into it is allowed and is not recorded."""
    return tensor.detach() if tensor.requires_grad else tensor


class Call:
    """Stages the tensors that meshard cannot use where they lie, and starts the requests."""

    __slots__ = ("_blocks", "_copies", "_device", "_requests", "group")

    def __init__(self, group: Group, device: torch.device, *, blocks: bool) -> None:
        self.group = group
        self._device = device
        self._blocks = blocks
        self._requests: list[Request] = []
        self._copies: list[Callable[[], object]] = []

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        if is_plain(tensor) and tensor.device == self._device:
            return tensor
        return self._empty(tensor.shape, tensor).copy_(_memory_of(tensor))

    def output(self, tensor: torch.Tensor, *, is_read: bool = False) -> torch.Tensor:
        if is_plain(tensor) and tensor.device == self._device:
            return tensor
        staged = self.input(tensor) if is_read else self._empty(tensor.shape, tensor)
        self.copy_later(staged, tensor)
        return staged

    def joined_input(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The tensors' elements, end to end."""
        joined, slices = self._joined(tensors)
        for tensor, part in zip(tensors, slices, strict=True):
            part.copy_(_memory_of(tensor))
        return joined

    def joined_output(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        joined, slices = self._joined(tensors)
        for tensor, part in zip(tensors, slices, strict=True):
            self.copy_later(part, tensor)
        return joined

    def copy_later(self, source: torch.Tensor, target: torch.Tensor) -> None:
        def copy() -> None:
            # Another thread may run this, outside the caller's inference mode.
            with torch.inference_mode(target.is_inference()):
                _memory_of(target).copy_(source)

        self._copies.append(copy)

    def run(self, name: str, *arguments: object, **options: object) -> None:
        """Run the group's call of that name, or start its non-blocking form."""
        if self._blocks and self._device.type == "cpu":
            getattr(self.group, name)(*arguments, **options)
        else:
            self._requests.append(getattr(self.group, "i" + name)(*arguments, **options))

    def end(self, outputs: list[torch.Tensor], source: int | None = None) -> Work | None:
        """PyTorch takes None for a blocking call that is done."""
        if self._blocks and not self._requests and not self._copies:
            return None
        gpu = self._device if self._device.type == "cuda" else None
        work = Work(self._requests, outputs, self._copies, gpu, source)
        if self._blocks:
            work.wait()
        return work

    def _empty(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        return torch.empty(shape, dtype=like.dtype, device=self._device)

    def _joined(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if len(tensors) != self.group.size:
            raise Error(f"the list has {len(tensors)} tensors, but needs {self.group.size}")
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise Error("the tensors of a list must have one dtype")
        counts = lengths(tensors)
        joined = self._empty([sum(counts)], tensors[0])
        parts = joined.split(counts)
        return joined, [part.view(t.shape) for part, t in zip(parts, tensors, strict=True)]


def lengths(tensors: Sequence[torch.Tensor]) -> list[int]:
    return [tensor.numel() for tensor in tensors]


def uneven(counts: list[int]) -> list[int] | None:
    """None where the call with equal slices will do, which is faster."""
    return counts if len(set(counts)) > 1 else None


def split_lengths(tensor: torch.Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    """The elements of each slice of an all-to-all. Without `rows`, the slices are equal."""
    if not rows:
        if tensor.dim() == 0 or len(tensor) % ranks != 0:
            shape = tuple(tensor.shape)
            raise Error(f"a tensor of shape {shape} does not split equally among {ranks} ranks")
        rows = [len(tensor) // ranks] * ranks
    if sum(rows) != len(tensor) or min(rows) < 0:
        raise Error(f"the splits {list(rows)} do not add up to the tensor's {len(tensor)} rows")
    return [count * math.prod(tensor.shape[1:]) for count in rows]
