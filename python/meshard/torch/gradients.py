"""Keeps each parameter's `grad` and the scheduler's gradient for it the same."""

import weakref
from collections.abc import Callable, Iterable, Sequence

import torch

from meshard import _core
from meshard.errors import Error
from meshard.torch.data_mesh import DataMesh
from meshard.torch.sharded_tensor import ShardedTensor
from meshard.torch.unit import Weight
from meshard.torch.world import as_tensor


class Gradients:
    """A `grad` is None, or the scheduler's own memory, or a tensor that the script has assigned."""

    def __init__(self, native: _core.Fsdp, mesh: DataMesh, weights: Sequence[Weight]) -> None:
        self._native = native
        self._mesh = mesh
        self._weights = weights
        self._trainable = {weight for weight in weights if weight.was_trainable}
        self._pieces: dict[Weight, weakref.ref[torch.Tensor]] = {}
        """The scheduler's memory as the script has got it."""
        self._held: set[Weight] = set()
        """Those for which the scheduler has a reduced gradient."""
        self._written: set[Weight] = set()
        """Those to which this rank has added since the last complete reduction."""
        self.are_unreduced = False

    def follow_requires_grad(self) -> None:
        """Collective if a flag has changed."""
        for weight in self._weights:
            if weight.sharded.requires_grad and weight not in self._trainable:
                weight.native.set_trainable(True)
                self._trainable.add(weight)
            elif weight in self._trainable and self._can_freeze(weight):
                self._take_back([weight])
                weight.native.set_trainable(False)
                self._trainable.remove(weight)
                self._held.discard(weight)

    def _can_freeze(self, weight: Weight) -> bool:
        # Freezing drops the scheduler's gradient, but PyTorch keeps it.
        is_idle = weight.sharded.grad is None and not self.are_unreduced
        return is_idle and not weight.sharded.requires_grad

    def _has_own_grad(self, weight: Weight) -> bool:
        grad = weight.sharded.grad
        piece = self._pieces[weight]() if weight in self._pieces else None
        return isinstance(grad, ShardedTensor) and grad.piece is piece

    def _take_back(self, weights: Iterable[Weight]) -> None:
        """Before their memory is zeroed. A gradient that the script has kept gets a copy."""
        for weight in weights:
            if self._has_own_grad(weight):
                weight.sharded.grad = None
            if weight in self._pieces and (kept := self._pieces.pop(weight)()) is not None:
                kept.data = kept.clone()

    def drop_cleared(self) -> None:
        """Zero the gradients whose `grad` the script has cleared or replaced."""
        cleared = {weight for weight in self._held if not self._has_own_grad(weight)}
        if cleared and cleared == self._held:
            self.drop_all()
        elif cleared and self.are_unreduced:
            raise Error(
                "some gradients were cleared while others were not yet reduced; clear them before "
                "the first microbatch of a step",
                "misuse",
            )
        else:
            self._take_back(cleared)
            for weight in cleared:
                weight.native.zero_grad()
            self._held -= cleared

    def drop_all(self) -> None:
        self._take_back(self._held)
        self._native.zero_grad()
        self._held.clear()
        self._written.clear()
        self.are_unreduced = False

    def target(
        self, weight: Weight, opened: _core.Pass, may_overwrite: bool
    ) -> tuple[torch.Tensor, bool]:
        """The memory that the reduction reads, and whether the caller must write all of it."""
        is_empty = may_overwrite and weight not in self._written
        self._written.add(weight)
        view = (opened.grad_to_overwrite if is_empty else opened.grad)(weight.native)
        return as_tensor(view, self._mesh.device), is_empty

    def publish(self) -> None:
        """Collective, after a complete reduction. A parameter that no rank has used keeps None."""
        is_used = bytearray(weight in self._written for weight in self._weights)
        self._mesh.everyone.all_reduce(is_used, op="max")
        self._written.clear()
        self.are_unreduced = False
        used = [weight for weight, flag in zip(self._weights, is_used, strict=True) if flag]
        for weight in used:
            self._adopt(weight)
        for weight in used:
            for hook in tuple((weight.sharded._post_accumulate_grad_hooks or {}).values()):
                hook(weight.sharded)

    def prepare_step(self, weights: Iterable[Weight]) -> None:
        """Before a fused optimizer reads the scheduler's gradients."""
        if self.are_unreduced:
            raise Error(
                "the optimizer's step needs reduced gradients; call "
                "set_requires_gradient_sync(True) before the last microbatch",
                "misuse",
            )
        self.drop_cleared()
        for weight in weights:
            if weight.sharded.grad is not None and weight in self._trainable:
                self._adopt(weight)

    def step(self, weights: Sequence[Weight], run: Callable[[], None]) -> None:
        """Run a fused optimizer's step, which zeroes these gradients unless it raises."""
        held = [weight for weight in weights if weight in self._held]
        self._take_back(held)
        try:
            run()
        except Error:
            for weight in held:
                self._adopt(weight)
            raise
        self._held.difference_update(held)

    def _adopt(self, weight: Weight) -> None:
        self._held.add(weight)
        if self._has_own_grad(weight):
            return
        piece = as_tensor(weight.native.shard_grad(), weight.unit.shard_device)
        own = ShardedTensor(piece, weight.sharded.sharding)
        if weight.sharded.grad is not None:
            own.add_(weight.sharded.grad.detach())
        weight.sharded.grad = own
        self._pieces[weight] = weakref.ref(piece)
