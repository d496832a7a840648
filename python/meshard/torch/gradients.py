"""Keeps each parameter's `grad` and the scheduler's gradient for it the same."""

from collections.abc import Iterable, Sequence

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
        self._tensors: dict[Weight, ShardedTensor] = {}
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
            elif not weight.sharded.requires_grad and weight in self._trainable:
                # Freezing drops the scheduler's gradient, but PyTorch keeps it.
                if weight.sharded.grad is None and not self.are_unreduced:
                    weight.native.set_trainable(False)
                    self._trainable.remove(weight)
                    self._held.discard(weight)

    def drop_cleared(self) -> None:
        """Zero the gradients whose `grad` the script has cleared or replaced."""
        cleared = {w for w in self._held if w.sharded.grad is not self._tensors[w]}
        if cleared and cleared == self._held:
            self.drop_all()
        elif cleared and self.are_unreduced:
            raise Error(
                "some gradients were cleared while others were not yet reduced; clear them before "
                "the first microbatch of a step",
                "misuse",
            )
        else:
            for weight in cleared:
                weight.native.zero_grad()
            self._held -= cleared

    def drop_all(self) -> None:
        self._native.zero_grad()
        self.mark_zeroed(self._held)
        self._written.clear()
        self.are_unreduced = False

    def mark_zeroed(self, weights: Iterable[Weight]) -> None:
        for weight in list(weights):
            if weight.sharded.grad is self._tensors.get(weight):
                weight.sharded.grad = None
            self._held.discard(weight)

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

    def _adopt(self, weight: Weight) -> None:
        if weight not in self._tensors:
            piece = as_tensor(weight.native.shard_grad(), weight.unit.shard_device)
            self._tensors[weight] = ShardedTensor(piece, weight.sharded.sharding)
        own, present = self._tensors[weight], weight.sharded.grad
        if present is not own:
            if present is not None:
                own.add_(present.detach())
            weight.sharded.grad = own
        self._held.add(weight)
