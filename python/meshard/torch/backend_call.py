"""One call of the backend: from PyTorch's tensors and options to those of a meshard group."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ReduceOp

from meshard._core import Group, Request
from meshard.errors import Error
from meshard.torch.work import GpuWork, Work, copy_out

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


class Call:
    """Stages the tensors that meshard cannot use where they lie, and starts the requests.

    `earlier` are the group's calls that may still be under way. meshard runs calls in order, but
    the copies around them are outside that order, so those of the same memory are waited for.
    """

    __slots__ = ("_blocks", "_copies", "_device", "_earlier", "_requests", "group")

    def __init__(
        self, group: Group, device: torch.device, earlier: Sequence[Work], *, blocks: bool
    ) -> None:
        self.group = group
        self._device = device
        self._earlier = earlier
        self._blocks = blocks
        self._requests: list[Request] = []
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []

    def _follow_earlier(self, tensor: torch.Tensor, *, is_staged: bool) -> None:
        for work in self._earlier:
            if is_staged or work.has_copies:
                storage = tensor.untyped_storage()
                if any(not t.is_sparse and t.untyped_storage() is storage for t in work.outputs):
                    work.wait()

    def _is_direct(self, tensor: torch.Tensor) -> bool:
        is_direct = is_plain(tensor) and tensor.device == self._device
        self._follow_earlier(tensor, is_staged=not is_direct)
        return is_direct

    def input(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_direct(tensor):
            return tensor
        return self._empty(tensor.shape, tensor).copy_(tensor.detach())

    def output(self, tensor: torch.Tensor, *, is_read: bool = False) -> torch.Tensor:
        if self._is_direct(tensor):
            return tensor
        staged = self.input(tensor) if is_read else self._empty(tensor.shape, tensor)
        self._copies.append((staged, tensor))
        return staged

    def joined_input(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """The tensors' elements, end to end."""
        joined, slices = self._joined(tensors)
        for tensor, part in zip(tensors, slices, strict=True):
            part.copy_(tensor.detach())
        return joined

    def joined_output(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        joined, slices = self._joined(tensors)
        self._copies += zip(slices, tensors, strict=True)
        return joined

    def run(self, name: str, *arguments: object, **options: object) -> None:
        """Run the group's call of that name, or start its non-blocking form."""
        dtypes = {argument.dtype for argument in arguments if isinstance(argument, torch.Tensor)}
        if len(dtypes) > 1:
            raise Error(f"the tensors of {name} must have one dtype, but have {dtypes}")
        if self._blocks and self._device.type == "cpu":
            getattr(self.group, name)(*arguments, **options)
        else:
            self._requests.append(getattr(self.group, "i" + name)(*arguments, **options))

    def end(self, outputs: list[torch.Tensor], source: int | None = None) -> Work | None:
        """PyTorch takes None for a blocking call that is done."""
        work = None
        if self._device.type == "cuda":
            work = GpuWork(self._requests, outputs, self._copies, self._device)
        elif not self._blocks:
            work = Work(self._requests, outputs, self._copies, source)
        if self._blocks:
            # Scripts take the end of a blocking call to mean that all earlier ones are done.
            for each in (*self._earlier, work) if work else self._earlier:
                each.wait()
            if work is None:
                copy_out(self._copies)
        return work

    def _empty(self, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
        return torch.empty(shape, dtype=like.dtype, device=self._device)

    def _joined(self, tensors: Sequence[torch.Tensor]) -> tuple[torch.Tensor, list[torch.Tensor]]:
        if len(tensors) != self.group.size:
            raise Error(f"the list has {len(tensors)} tensors, but needs {self.group.size}")
        if len({tensor.dtype for tensor in tensors}) > 1:
            raise Error("the tensors of a list must have one dtype")
        for tensor in tensors:
            self._follow_earlier(tensor, is_staged=True)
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
