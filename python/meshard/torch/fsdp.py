"""`fully_shard`, with the arguments and habits of PyTorch's FSDP2."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy

from meshard.errors import Error
from meshard.torch import data_mesh, direct_gradients
from meshard.torch.model import model_of
from meshard.torch.sharded_tensor import ShardedTensor
from meshard.torch.unit import TRAINABLE_DTYPES, Location, Unit, weight_of

Modules = TypeVar("Modules", bound=nn.Module | Sequence[nn.Module])


def fully_shard(
    module: Modules,
    *,
    mesh: data_mesh.MeshArgument = None,
    reshard_after_forward: bool | int | None = None,
    shard_placement_fn: Callable[[nn.Parameter], object] | None = None,
    mp_policy: MixedPrecisionPolicy | None = None,
    offload_policy: OffloadPolicy | None = None,
    ignored_params: Iterable[nn.Parameter] | None = None,
    dp_mesh_dims: None = None,
) -> Modules:
    """Shard a module's parameters over the ranks, and gather them only while it runs.

    Call it on each layer, and then on the whole model, on all ranks. Each call takes the parameters
    that no earlier call has taken. They become ShardedTensors, so make the optimizer afterwards.

    `mesh` is a DeviceMesh of one dimension, or of two for replicas and shards, or the pair of those
    two sizes. By default all ranks shard, on GPUs if there are any. An integer as
    `reshard_after_forward` keeps one copy on each node. `shard_placement_fn` has no effect, since a
    piece is a run of the flattened parameter.
    """
    del shard_placement_fn
    modules = [module] if isinstance(module, nn.Module) else list(module)
    for each in modules:
        if isinstance(each, FSDPModule):
            raise Error(f"fully_shard was called twice on a {type(each).__name__}")
        if type(each).forward is nn.Module.forward:
            raise Error(f"a {type(each).__name__} has no forward; shard the modules inside it")
    unit = Unit(
        modules,
        data_mesh.resolve(mesh, dp_mesh_dims),
        mp_policy or MixedPrecisionPolicy(),
        reshard_after_forward,
        isinstance(offload_policy, CPUOffloadPolicy),
    )

    unit.ignored = set(ignored_params or ())

    own_modules, inner_units = _divide(modules)
    found: list[tuple[str, Location, nn.Parameter]] = []
    for path, each in own_modules:
        for name, parameter in each._parameters.items():
            if parameter is not None and parameter not in unit.ignored:
                _check_parameter(path + name, parameter)
                found.append((path + name, (each, name), parameter))
    with torch.inference_mode(False):
        unit.take(found)
    # A buffer that several modules share must stay one tensor.
    move = functools.cache(lambda buffer: buffer.to(unit.mesh.device))
    for _, each in own_modules:
        direct_gradients.install(each)
        each.register_load_state_dict_pre_hook(_copy_instead_of_assigning)
        for name, buffer in each._buffers.items():
            if buffer is not None and not buffer.is_meta:
                each._buffers[name] = move(buffer)

    # A module that has run already is a model of its own.
    unit.children = [inner for inner in inner_units if not inner.model and not inner.parent]
    for child in unit.children:
        child.parent = unit
    for each in modules:
        each.__class__ = _sharded_class(each.__class__)
        each._meshard_unit = unit
    return module


def _copy_instead_of_assigning(
    module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: object
) -> None:
    """For `load_state_dict(assign=True)`: a piece must stay in the scheduler's memory."""
    if not metadata.get("assign_to_params_buffers"):
        return
    for name, parameter in module._parameters.items():
        value = state.get(prefix + name)
        if (
            isinstance(parameter, ShardedTensor)
            and getattr(value, "shape", None) == parameter.shape
        ):
            parameter.detach().copy_(state[prefix + name].detach())
            state[prefix + name] = parameter


def _divide(modules: Sequence[nn.Module]) -> tuple[list[tuple[str, nn.Module]], list[Unit]]:
    """The modules that no inner unit holds, with their paths, and the outermost inner units."""
    own: dict[nn.Module, str] = {}
    inner: dict[Unit, None] = {}

    def visit(path: str, module: nn.Module) -> None:
        if isinstance(module, FSDPModule):
            inner[module._meshard_unit] = None
        elif module not in own:
            own[module] = path
            for name, child in module.named_children():
                visit(f"{path}{name}.", child)

    for index, module in enumerate(modules):
        visit(f"{index}." if len(modules) > 1 else "", module)
    return [(path, module) for module, path in own.items()], list(inner)


def _check_parameter(name: str, parameter: nn.Parameter) -> None:
    is_subclass = type(parameter).__torch_dispatch__ is not nn.Parameter.__torch_dispatch__
    if nn.parameter.is_lazy(parameter):
        raise Error(f'"{name}" has no shape yet; run the module once before fully_shard')
    if parameter.requires_grad and parameter.dtype not in TRAINABLE_DTYPES:
        raise Error(f'"{name}" is {parameter.dtype}, but meshard trains only f32, bf16 and f16')
    if (is_subclass and not weight_of(parameter)) or parameter.layout is not torch.strided:
        kind = type(parameter).__name__ if is_subclass else f"{parameter.layout} tensor"
        raise Error(
            f'"{name}" is a {kind}, but meshard shards only plain dense tensors; pass it in '
            "ignored_params"
        )


@functools.cache
def _sharded_class(original: type[nn.Module]) -> type:
    members = {"_original_class": original, "__module__": original.__module__}
    # It keeps the name, by which transformers looks up a model's architecture.
    return type(original.__name__, (FSDPModule, original), members)


@torch.compiler.disable(recursive=False)
def _call(unit: Unit, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return model_of(unit).call(unit, function, args, kwargs)


def register_fsdp_forward_method(module: nn.Module, method_name: str) -> None:
    """Make another method than `forward`, such as `generate`, gather the module's parameters."""
    if isinstance(module, FSDPModule):
        method = getattr(module, method_name)
        wrapped = functools.partial(_call, module._meshard_unit, method)
        setattr(module, method_name, functools.update_wrapper(wrapped, method))


class UnshardHandle:
    """What `FSDPModule.unshard(async_op=True)` returns."""

    def __init__(self, module: "FSDPModule") -> None:
        self._module = module

    def wait(self) -> None:
        self._module.unshard()


class FSDPModule:
    """The class that `fully_shard` adds to a module's own."""

    _original_class: type[nn.Module]
    _meshard_unit: Unit

    def __new__(cls, *args: object, **kwargs: object) -> nn.Module:
        """A slice of a sharded nn.Sequential is an ordinary one."""
        return cls._original_class(*args, **kwargs)

    def __call__(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        # Not in hooks: so it also encloses a layer's own activation checkpointing and compilation.
        return _call(self._meshard_unit, super().__call__, *args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, _protocol: object) -> NoReturn:
        raise Error(
            "a sharded module cannot be copied or pickled; copy it before fully_shard, and save it "
            "with meshard.save",
            "misuse",
        )

    def _apply(
        self: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True
    ) -> nn.Module:
        """`to` and `to_empty` convert the buffers. The pieces stay where the scheduler has them."""
        unit = self._meshard_unit
        self.reshard()
        for weight in unit.weights:
            weight.check_not_replaced()
            sample = convert(torch.empty(0, dtype=weight.stored_dtype, device=unit.shard_device))
            if sample.dtype != weight.stored_dtype or sample.device.type not in (
                unit.shard_device.type,
                unit.mesh.device.type,
            ):
                raise Error(
                    f"a sharded module cannot be converted to {sample.dtype} on {sample.device}; "
                    "convert it before fully_shard, or use mp_policy",
                    "misuse",
                )
        try:
            for weight in unit.weights:
                weight.show(None)
            return super()._apply(convert, recurse)  # type: ignore[misc]
        finally:
            for weight in unit.weights:
                weight.show(weight.sharded)

    def _units(self: nn.Module, recurse: bool) -> Iterator[Unit]:
        for module in self.modules() if recurse else [self]:
            if isinstance(module, FSDPModule):
                yield module._meshard_unit

    def unshard(self, async_op: bool = False) -> UnshardHandle | None:
        """Collective. Show copies of this module's own whole parameters.

        They stay until `reshard()` or the module's next call. With `async_op`, the handle's
        `wait()` does the work.
        """
        if async_op:
            return UnshardHandle(self)
        for weight in self._meshard_unit.weights:
            if weight.shown is weight.sharded:
                weight.show_copy()
        return None

    def reshard(self) -> None:
        """Show this module's own sharded parameters again."""
        for weight in self._meshard_unit.weights:
            weight.drop_copy()

    def reset_iter_state(self) -> None:
        """Collective. Drop the gradients, and what a backward that raised has left open."""
        model_of(self._meshard_unit).recover()

    def set_requires_gradient_sync(
        self, requires_gradient_sync: bool, *, recurse: bool = True
    ) -> None:
        """If it is off for any module, the whole model's gradients add up on each rank, in f32."""
        for unit in self._units(recurse):
            unit.reduces_gradients = unit.reduces_over_replicas = requires_gradient_sync

    def set_requires_all_reduce(self, requires_all_reduce: bool, *, recurse: bool = True) -> None:
        """If it is off for any module, gradients are reduced into shards but not over replicas."""
        for unit in self._units(recurse):
            unit.reduces_over_replicas = requires_all_reduce

    def set_gradient_divide_factor(self, factor: float) -> None:
        """What the sum of the ranks' gradients is divided by, for the whole model."""
        self._meshard_unit.gradient_divisor = factor

    def set_reshard_after_forward(self, reshard_after_forward: bool, recurse: bool = True) -> None:
        """It has no effect after the model's first call, which plans the memory."""
        for unit in self._units(recurse):
            unit.reshard_after_forward = reshard_after_forward

    def set_modules_to_forward_prefetch(self, modules: Sequence["FSDPModule"]) -> None:
        """Before the first call. The model gathers as many units ahead as the longest list has."""
        self._meshard_unit.prefetch = max(self._meshard_unit.prefetch, len(modules))

    set_modules_to_backward_prefetch = set_modules_to_forward_prefetch

    def _needs_no_tuning(self, *_args: object, **_kwargs: object) -> None:
        """FSDP2 tunes its speed or memory with this, and meshard's scheduler needs no such hint."""

    set_is_last_backward = set_reshard_after_backward = set_post_optim_event = _needs_no_tuning
    set_force_sum_reduction_for_comms = set_unshard_in_backward = _needs_no_tuning
    set_allocate_memory_from_process_group_for_comm = _needs_no_tuning
    set_reduce_scatter_unused_params = _needs_no_tuning

    def _lacks_hooks(self, *_args: object, **_kwargs: object) -> NoReturn:
        raise Error("meshard's scheduler runs its own collectives, and has no hooks for them")

    set_custom_all_gather = set_custom_reduce_scatter = _lacks_hooks
    set_custom_all_reduce = set_all_reduce_hook = _lacks_hooks
