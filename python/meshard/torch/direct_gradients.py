"""Linear and embedding layers that write their weight's gradient where the reduction reads it.

Autograd would compute it in memory of its own, from which it must be copied. For a large vocabulary
that takes several tensors of the embedding's size, and these layers hold nearly all of most models.
"""

import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

# Takes whether the caller can overwrite. Returns the memory, and whether the caller must do so.
Target = Callable[[bool], tuple[Tensor, bool]]

_TARGET = "_meshard_gradient_target"


def set_target(gathered: nn.Parameter, target: Target) -> None:
    setattr(gathered, _TARGET, target)


def install(module: nn.Module) -> None:
    """Replace the forward of a plain nn.Linear or nn.Embedding. Other modules stay as they are."""
    forward = _FORWARDS.get(type(module).forward)
    if forward is not None and "forward" not in vars(module):
        module.forward = types.MethodType(forward, module)


def _target_for(weight: Tensor, input: Tensor) -> Target | None:
    """None where the layer must be PyTorch's own, because something traces or transforms it."""
    if torch.compiler.is_compiling() or not (torch.is_grad_enabled() and weight.requires_grad):
        return None
    is_plain = type(input) is Tensor and input.layout is torch.strided and not input.is_nested
    is_transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if not is_plain or is_transformed or torch.is_autocast_enabled(input.device.type):
        return None
    return None if weight._backward_hooks or input.numel() == 0 else getattr(weight, _TARGET, None)


def _accumulates(ctx: Any) -> bool:
    """Whether this backward adds to the weight's `grad`, which torch.autograd.grad does not."""
    accumulator = ctx.next_functions[1][0]
    if torch.is_grad_enabled() or not accumulator.variable.requires_grad:
        return False
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        # PyTorch refuses the question for a tensor whose gradient torch.autograd.grad returns.
        return False


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None, target: Target
    ) -> Tensor:
        ctx.save_for_backward(rows, weight)
        ctx.target = target
        return nn.functional.linear(rows, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        # First, since its error is clearer than autograd's if the weight is not gathered.
        memory, is_empty = ctx.target(True) if _accumulates(ctx) else (None, False)
        rows, weight = ctx.saved_tensors
        of_weight = None
        if memory is not None:
            memory.addmm_(gradient.T, rows, beta=0 if is_empty else 1)
        else:
            of_weight = gradient.T @ rows
        of_rows = gradient @ weight if ctx.needs_input_grad[0] else None
        return of_rows, of_weight, gradient.sum(0) if ctx.needs_input_grad[2] else None, None


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, indices: Tensor, weight: Tensor, padding: int, target: Target) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.rows, ctx.padding, ctx.target = len(weight), padding, target
        return nn.functional.embedding(indices, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (indices,) = ctx.saved_tensors
        dense_backward = torch.ops.aten.embedding_dense_backward
        if not _accumulates(ctx):
            return None, dense_backward(gradient, indices, ctx.rows, ctx.padding, False), None, None
        # Adding equal indices straight into the table would round after each, in any order on a
        # GPU. So their sum goes to their first place in the sorted list, and the rest are 0.
        ordered = indices.sort().values
        sums = dense_backward(
            gradient, torch.searchsorted(ordered, indices), len(indices), -1, False
        )
        sums.masked_fill_((ordered == ctx.padding)[:, None], 0)
        ctx.target(False)[0].index_add_(0, ordered, sums)
        return None, None, None, None


def _linear_forward(self: nn.Linear, input: Tensor) -> Tensor:
    weight = self.weight
    target = _target_for(weight, input)
    if target is None or input.dim() == 0:
        return nn.functional.linear(input, weight, self.bias)
    # The views lie outside the function, whose own views PyTorch forbids to change in place.
    rows = _Linear.apply(input.reshape(-1, input.shape[-1]), weight, self.bias, target)
    return rows.view(*input.shape[:-1], len(weight))


def _embedding_forward(self: nn.Embedding, input: Tensor) -> Tensor:
    is_usual = self.max_norm is None and not self.scale_grad_by_freq and not self.sparse
    # With more tokens than rows, PyTorch's own gradient is the smaller tensor.
    is_worthwhile = is_usual and input.numel() < self.num_embeddings
    target = _target_for(self.weight, input) if is_worthwhile else None
    if target is None:
        return nn.Embedding.forward(self, input)
    padding = -1 if self.padding_idx is None else self.padding_idx
    rows = _Embedding.apply(input.contiguous().view(-1), self.weight, padding, target)
    return rows.view(*input.shape, rows.shape[1])


_FORWARDS = {nn.Linear.forward: _linear_forward, nn.Embedding.forward: _embedding_forward}
