"""PyTorch's operations on sharded tensors.

Every choice here depends only on shapes and on Sharding.key, so all ranks make the same one.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from meshard.errors import Error
from meshard.torch import sharded_tensor as tensors

aten = torch.ops.aten
Op: TypeAlias = torch._ops.OpOverload
Args = tuple[Any, ...]
Kwargs = dict[str, Any]

# These treat each element alone, although PyTorch does not tag them as pointwise.
_ELEMENTWISE = {
    *("_to_copy", "clone", "copy_", "fill", "fill_", "zero_", "masked_fill_"),
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("_fused_adam_", "_fused_adamw_", "_fused_adagrad_", "_fused_sgd_"),
}
_FOREACH_REDUCTIONS = {"_foreach_norm", "_foreach_max", "_foreach_powsum", "_foreach_mm"}
# These do not read their tensor, so it need not be gathered.
_OVERWRITING = {"normal_", "uniform_", "bernoulli_", "random_", "exponential_"}


class _NeedsWholeError(Exception):
    """The arguments of an element-wise operation are not sharded alike."""


def dispatch(op: Op, args: Args, kwargs: Kwargs) -> object:
    try:
        return _rule_for(op)(op, args, kwargs)
    except _NeedsWholeError:
        if op.overloadpacket.__name__.startswith("_foreach_") and len(args[0]) > 1:
            return _one_by_one(op, args, kwargs)
        return _on_wholes(op, args, kwargs)


def _one_by_one(op: Op, args: Args, kwargs: Kwargs) -> object:
    """An operation on lists, of which only some tensors need gathering, and not all at once."""

    def at(index: int, value: object) -> object:
        return value[index : index + 1] if isinstance(value, list) else value

    results: list[Any] = [
        dispatch(op, tuple(at(index, arg) for arg in args), kwargs) for index in range(len(args[0]))
    ]
    return None if results[0] is None else [result[0] for result in results]


@cache
def _rule_for(op: Op) -> Callable[[Op, Args, Kwargs], object]:
    name = op.overloadpacket.__name__
    if name in ("detach", "alias"):
        return _alias
    if op is aten.new_empty.default:
        return _new_empty
    if op in (aten.linalg_vector_norm.default, aten._foreach_norm.Scalar):
        return _norms
    if name == "_amp_foreach_non_finite_check_and_unscale_":
        return _unscale
    if op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd):
        # They get this far only in inference mode.
        return lambda op, args, kwargs: op.decompose(*args, **kwargs)
    if torch.Tag.inplace_view in op.tags:
        raise Error(f"{name} would change the shape of a sharded tensor in place", "misuse")
    if op.is_view:
        return _view
    gives_tensors = all("Tensor" in str(result.type) for result in op._schema.returns)
    is_pointwise = torch.Tag.pointwise in op.tags and gives_tensors
    is_foreach = name.startswith("_foreach_") and name not in _FOREACH_REDUCTIONS
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    if (is_pointwise or is_foreach or name in _ELEMENTWISE) and not is_random:
        return _on_pieces
    return _on_wholes


@cache
def _written(op: Op) -> frozenset[int | str]:
    """The positions and names of the arguments that the operation changes."""
    return frozenset(
        key
        for position, argument in enumerate(op._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
        for key in (position, argument.name)
    )


def _keyed(args: Args, kwargs: Kwargs) -> Iterator[tuple[int | str, Any]]:
    yield from enumerate(args)
    yield from kwargs.items()


def _alias(op: Op, args: Args, kwargs: Kwargs) -> object:
    (tensor,) = args
    if isinstance(tensor, tensors.ShardedView):
        return _view(op, args, kwargs)
    # A view of a normal tensor must be normal, also in inference mode.
    with torch.inference_mode(tensor.is_inference()):
        return tensors.ShardedTensor(tensor.piece, tensor.sharding)


def _new_empty(op: Op, args: Args, kwargs: Kwargs) -> object:
    """PyTorch's asynchronous checkpoints copy a tensor with this, and name the device."""
    tensor, shape = args
    if isinstance(tensor, tensors.ShardedView):
        return op(tensor.source.piece, shape, **kwargs)
    if tuple(shape) != tensor.shape or kwargs.get("device") is None:
        return op(tensor.piece, shape, **kwargs)
    return tensors.ShardedTensor(op(tensor.piece, tensor.piece.shape, **kwargs), tensor.sharding)


def _view(op: Op, args: Args, kwargs: Kwargs) -> object:
    tensor, *rest = args
    is_view = isinstance(tensor, tensors.ShardedView)
    source = tensor.source if is_view else tensor
    if not isinstance(source, tensors.ShardedTensor):
        raise _NeedsWholeError

    def select(whole: torch.Tensor) -> Any:
        return op(tensor.select_from(whole) if is_view else whole, *rest, **kwargs)

    def select_part(index: int) -> Callable[[torch.Tensor], torch.Tensor]:
        return lambda whole: select(whole)[index]

    with torch.inference_mode(tensor.is_inference()):
        like = select(torch.empty(source.shape, dtype=source.dtype, device="meta"))
        if isinstance(like, torch.Tensor):
            return tensors.ShardedView(source, select)
        return [tensors.ShardedView(source, select_part(index)) for index in range(len(like))]


def _piece(value: object, sharding: "tensors.Sharding | None", is_written: bool) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    if isinstance(value, tensors.ShardedTensor) and value.sharding == sharding:
        if is_written:
            value.announce_write()
        return value.piece
    if isinstance(value, tensors.ShardedTensor | tensors.ShardedView):
        raise _NeedsWholeError
    if sharding is None or (value.dim() == 0 and not is_written):
        return value
    if is_written or torch.broadcast_shapes(value.shape, sharding.shape) != sharding.shape:
        raise _NeedsWholeError
    return sharding.piece_of(value)


def _sharding_among(values: Iterator[object]) -> "tensors.Sharding | None":
    return next((v.sharding for v in values if isinstance(v, tensors.ShardedTensor)), None)


def _on_pieces(op: Op, args: Args, kwargs: Kwargs) -> object:
    """An element-wise operation. In lists, the tensors at each index go together."""
    written = _written(op)
    has_lists = any(isinstance(arg, list) for arg in args[:2])
    lists = [arg for arg in args if isinstance(arg, list) and arg] if has_lists else []
    if lists:
        shardings = [_sharding_among(iter(values)) for values in zip(*lists, strict=True)]
        single = None
    else:
        single = _sharding_among(value for _, value in _keyed(args, kwargs))

    def convert(key: int | str, value: object) -> object:
        if lists and isinstance(value, list):
            return [_piece(v, s, key in written) for v, s in zip(value, shardings, strict=False)]
        return _piece(value, single, key in written)

    piece_args = [convert(key, value) for key, value in enumerate(args)]
    piece_kwargs = {key: convert(key, value) for key, value in kwargs.items()}
    # A piece has one dimension, so a format for images does not apply to it.
    piece_kwargs.pop("memory_format", None)
    result = op(*piece_args, **piece_kwargs)
    if result is None:
        return None
    if written:
        changed = tuple(value for key, value in _keyed(args, kwargs) if key in written)
        return changed[0] if len(changed) == 1 else changed
    if single is None:
        pairs = zip(result, shardings, strict=True)
        return [tensors.ShardedTensor(piece, s) if s else piece for piece, s in pairs]
    return tree_map_only(torch.Tensor, lambda piece: tensors.ShardedTensor(piece, single), result)


def _on_wholes(op: Op, args: Args, kwargs: Kwargs) -> object:
    """Gather the tensors, run the operation, and keep this rank's piece of what it has changed."""
    distributed = (tensors.ShardedTensor, tensors.ShardedView)
    wholes: dict[int, torch.Tensor] = {}
    changed: list[tensors.ShardedTensor] = []
    is_overwritten = op.overloadpacket.__name__ in _OVERWRITING

    def whole_of(tensor: torch.Tensor, is_written: bool) -> torch.Tensor:
        is_view = isinstance(tensor, tensors.ShardedView)
        source = tensor.source if is_view else tensor
        if id(source.piece) not in wholes:
            is_unread = is_overwritten and is_written and not is_view
            wholes[id(source.piece)] = (
                source.piece.new_empty(source.shape) if is_unread else source.full_tensor()
            )
        if is_written:
            changed.append(source)
        whole = wholes[id(source.piece)]
        return tensor.select_from(whole) if is_view else whole

    def convert(key: int | str, value: object) -> object:
        return tree_map_only(distributed, lambda t: whole_of(t, key in _written(op)), value)

    result = op(
        *[convert(key, value) for key, value in enumerate(args)],
        **{key: convert(key, value) for key, value in kwargs.items()},
    )
    for source in changed:
        source.announce_write()
        source.piece.copy_(source.sharding.piece_of(wholes[id(source.piece)]))
    results = op._schema.returns
    if len(results) == 1 and results[0].alias_info and results[0].alias_info.is_write:
        return next(value for key, value in _keyed(args, kwargs) if key in _written(op))
    return result


def _sharded_on_one_group(values: Sequence[object]) -> "list[tensors.ShardedTensor]":
    sharded = [value for value in values if isinstance(value, tensors.ShardedTensor)]
    if len({tuple(t.sharding.group.ranks) + (t.device,) for t in sharded}) != 1:  # noqa: RUF005
        raise _NeedsWholeError
    return sharded


def _norms(op: Op, args: Args, kwargs: Kwargs) -> object:
    """The norms of whole tensors, from those of their pieces, with one collective."""
    named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    values = args[0] if isinstance(args[0], list) else [args[0]]
    order = named.get("ord", 2)
    if named.get("dim") is not None or named.get("keepdim") or order <= 0:
        raise _NeedsWholeError
    if any(isinstance(value, tensors.ShardedView) or value.is_complex() for value in values):
        raise _NeedsWholeError
    sharded = _sharded_on_one_group(values)

    def norm_of(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.numel() == 0:
            return tensor.new_zeros((), dtype=torch.float64)
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        return torch.linalg.vector_norm(tensor, order, dtype=dtype).double()

    terms = torch.stack([norm_of(tensor.piece) for tensor in sharded])
    group = sharded[0].sharding.group
    if math.isinf(order):
        group.all_reduce(terms, op="max")
    else:
        group.all_reduce(terms.pow_(order))
        terms.pow_(1 / order)
    totals = iter(terms)
    norms = [
        (next(totals) if isinstance(value, tensors.ShardedTensor) else norm_of(value)).to(
            named.get("dtype") or value.dtype, copy=True
        )
        for value in values
    ]
    return norms if isinstance(args[0], list) else norms[0]


def _unscale(op: Op, args: Args, kwargs: Kwargs) -> None:
    """For GradScaler, whose ranks must agree on an overflow."""
    gradients, found_overflow, inverse_scale = args
    group = _sharded_on_one_group(gradients)[0].sharding.group
    pieces = [g.piece if isinstance(g, tensors.ShardedTensor) else g for g in gradients]
    op(pieces, found_overflow, inverse_scale)
    group.all_reduce(found_overflow, op="max")
