"""Modules, optimizers and schedulers as the state of a checkpoint."""

import dataclasses
import io
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Protocol

import torch
from torch import nn

import meshard
from meshard.errors import Error
from meshard.state_dict import StateEntry, Stateful
from meshard.torch import world
from meshard.torch.fsdp import FSDPModule
from meshard.torch.optim import FusedOptimizer
from meshard.torch.sharded_tensor import ShardedTensor

_EXTRA_STATE = "_extra_state"


class HasStateDict(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> object: ...


class StateDict(meshard.StateDict):
    """The state of a model and of what trains it, for `meshard.save`, `load` and `Series`.

        state = StateDict(model, optimizer=optimizer, scheduler=scheduler)

    Each keyword names a section. Its value is a module, an optimizer of the model's parameters, or
    any object with `state_dict` and `load_state_dict`. `group` holds the ranks that save together.
    By default those are the ranks of the model's mesh.
    """

    def __init__(
        self, model: nn.Module, *, group: meshard.Group | None = None, **others: HasStateDict
    ) -> None:
        units = (m._meshard_unit for m in model.modules() if isinstance(m, FSDPModule))
        if group is None:
            group = (next((unit.mesh.context for unit in units), None) or world.context()).world
        super().__init__(group)
        modules = {"model": model} | {k: v for k, v in others.items() if isinstance(v, nn.Module)}
        names: dict[torch.Tensor, str] = {}
        for section, module in modules.items():
            self._add_module(section, module, group.rank)
            for name, value in module.state_dict(keep_vars=True).items():
                if isinstance(value, nn.Parameter):
                    names.setdefault(value, name if module is model else f"{section}.{name}")
        for section, owner in others.items():
            if isinstance(owner, torch.optim.Optimizer):
                state = _OptimizerState(owner, names)
                self.add_owner(section, state)
                self._add_object(section, f"{section}.groups", state.settings, state.set_settings)
            elif section not in modules:
                self._add_object(section, section, owner.state_dict, owner.load_state_dict)

    def _add_module(self, section: str, module: nn.Module, rank: int) -> None:
        self.add_owner(section, _ModuleState(module, rank))
        # Wrappers such as checkpoint_wrapper change the names, but not their order.
        names = [name for name in module.state_dict() if name.endswith(_EXTRA_STATE)]
        owners = [
            inner
            for _, inner in module.named_modules(remove_duplicate=False)
            if type(inner).get_extra_state is not nn.Module.get_extra_state
        ]
        for name, owner in zip(names, owners, strict=True):
            path = f"{section}.{name}".removesuffix(f".{_EXTRA_STATE}")
            self._add_object(
                section, path, owner.get_extra_state, owner.set_extra_state, is_divisible=False
            )

    def _add_object(
        self,
        section: str,
        owner: str,
        get: Callable[[], object],
        set_: Callable[[Any], object],
        *,
        is_divisible: bool = True,
    ) -> None:
        """State that is divided among the ranks, as a data loader's is, has no one value."""

        def serialize() -> bytes:
            buffer = io.BytesIO()
            torch.save(get(), buffer)
            # Find out now, and not at a restart, that the state cannot be read back.
            _deserialize(owner, buffer.getvalue())
            return buffer.getvalue()

        def set_all(by_rank: dict[int, bytes]) -> None:
            values = [_deserialize(owner, stored) for stored in dict.fromkeys(by_rank.values())]
            if is_divisible and not all(_are_equal(values[0], value) for value in values[1:]):
                raise Error(
                    f'the {len(by_rank)} ranks that saved "{owner}" had different states, so it '
                    "loads only on as many ranks; leave it out of the StateDict"
                )
            set_(values[0])

        def set_own(stored: bytes) -> None:
            set_(_deserialize(owner, stored))

        self.add_extra(section, owner, serialize, set_own, per_rank=True, set_all=set_all)


def _deserialize(owner: str, stored: bytes) -> object:
    try:
        return torch.load(io.BytesIO(stored), weights_only=True, map_location="cpu")
    except Exception as error:
        raise Error(
            f'the state of "{owner}" holds more than tensors, numbers, strings and containers; '
            "allow its classes with torch.serialization.add_safe_globals"
        ) from error


def _are_equal(first: Any, second: Any) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return bool(torch.equal(first, second))
    if isinstance(first, dict):
        return _are_equal(list(first.items()), list(second.items()))
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(_are_equal, first, second))
    return bool(first == second)


def _entry(name: str, tensor: torch.Tensor) -> StateEntry:
    if isinstance(tensor, ShardedTensor):
        return StateEntry(name, tensor.shape, tensor.sharding.boxes(), tensor.piece)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise Error(f'"{name}" is a {type(tensor).__name__}; use torch.distributed.checkpoint')
    return StateEntry.whole(name, tensor)


class _ModuleState(Stateful):
    def __init__(self, module: nn.Module, rank: int) -> None:
        self._module = module
        self._rank = rank
        self._is_loading = False
        self._staged: dict[str, torch.Tensor] = {}

    def prepare_entries(self, is_stored: Callable[[str], bool]) -> None:
        self._is_loading = True

    def state_entries(self) -> Iterable[StateEntry]:
        is_loading, self._is_loading = self._is_loading, False
        for module in self._module.modules():
            if isinstance(module, FSDPModule):
                module.reshard()
        names: dict[torch.Tensor, list[str]] = defaultdict(list)
        for name, value in self._module.state_dict(keep_vars=True).items():
            if not name.endswith(_EXTRA_STATE):
                names[value].append(name)
        own = {*self._module.parameters(), *self._module.buffers()}

        self._staged = {}
        for tensor, (name, *aliases) in names.items():
            if tensor.is_meta:
                raise Error(f'"{name}" is on the meta device; call to_empty after fully_shard')
            values = tensor.detach()
            if not values.is_contiguous() or tensor not in own:
                values = self._staged[name] = values.contiguous()
            is_parameter = isinstance(tensor, nn.Parameter)
            entry = dataclasses.replace(
                _entry(name, values), aliases=aliases, is_trained=tensor.requires_grad
            )
            # Each rank has running statistics of its own. As in DDP, rank 0's count.
            if not is_parameter and not is_loading and self._rank > 0:
                entry = dataclasses.replace(entry, boxes=[], data=values.new_empty(0))
            yield entry

    def after_load(self) -> None:
        if self._staged:
            self._module.load_state_dict(self._staged, strict=False)
        for parameter in self._module.parameters():
            if isinstance(parameter, ShardedTensor):
                parameter.announce_write()
        self._staged = {}


class _OptimizerState(Stateful):
    """Each tensor of a parameter's state is named as in "layer.weight.exp_avg"."""

    def __init__(self, optimizer: torch.optim.Optimizer, names: dict[torch.Tensor, str]) -> None:
        self._optimizer = optimizer
        self._names = names
        self._loaded: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        self._is_loading = False
        self._steps: list[tuple[torch.Tensor, torch.Tensor]] = []
        self.settings()

    def _name_of(self, parameter: torch.Tensor) -> str:
        if parameter not in self._names:
            raise Error(
                f"the optimizer has a parameter of shape {tuple(parameter.shape)} that is not in "
                "the model; make the optimizer after fully_shard"
            )
        return self._names[parameter]

    def settings(self) -> list[dict[str, Any]]:
        return [
            {**group, "params": [self._name_of(parameter) for parameter in group["params"]]}
            for group in self._optimizer.param_groups
        ]

    def set_settings(self, stored: list[dict[str, Any]]) -> None:
        if [set(g["params"]) for g in stored] != [set(g["params"]) for g in self.settings()]:
            raise Error("the checkpoint's optimizer has other groups of parameters than this one")
        for group, values in zip(self._optimizer.param_groups, stored, strict=True):
            # How a step is computed is this run's choice, not the checkpoint's.
            kept = ("params", "param_names", "foreach", "fused", "capturable", "differentiable")
            for key in values.keys() - kept:
                # An optimizer that is captured in a graph reads its learning rate from a tensor.
                is_tensor = isinstance(group.get(key), torch.Tensor)
                group[key] = group[key].fill_(values[key]) if is_tensor else values[key]

    def prepare_entries(self, is_stored: Callable[[str], bool]) -> None:
        self._is_loading = True
        self._loaded = {}
        for group in self._optimizer.param_groups:
            for parameter in group["params"]:
                name, state = self._name_of(parameter), self._optimizer.state.get(parameter)
                if isinstance(self._optimizer, FusedOptimizer):
                    keys = self._optimizer.state_keys
                    state = dict.fromkeys(key for key in keys if is_stored(f"{name}.{key}"))
                elif not state:
                    state = _blank_state(self._optimizer, group, parameter, is_stored, name)
                # A parameter that has had no gradient yet has no state in the files.
                if any(is_stored(f"{name}.{key}") for key in state):
                    self._loaded[parameter] = state

    def state_entries(self) -> Iterable[StateEntry]:
        is_loading, self._is_loading = self._is_loading, False
        if isinstance(self._optimizer, FusedOptimizer):
            self._optimizer.expose_state(self._loaded if is_loading else None)
            self._loaded = {each: self._optimizer.state[each] for each in self._loaded}
        self._steps = []
        for parameter, state in (self._loaded if is_loading else self._optimizer.state).items():
            for key, value in state.items():
                name = f"{self._name_of(parameter)}.{key}"
                if not isinstance(value, torch.Tensor):
                    raise Error(
                        f'the optimizer\'s state "{name}" is a {type(value).__name__}, but meshard '
                        "saves only tensors; use torch.distributed.checkpoint"
                    )
                if key == "step":
                    # As an integer, so that meshard's and PyTorch's optimizers load each other's.
                    self._steps.append((value, value.to(torch.int64)))
                yield _entry(name, self._steps[-1][1] if key == "step" else value)

    def after_load(self) -> None:
        for step, count in self._steps:
            step.copy_(count)
        for parameter in self._optimizer.state.keys() - self._loaded.keys():
            if isinstance(self._optimizer, FusedOptimizer):
                for tensor in self._optimizer.state[parameter].values():
                    tensor.zero_()
            else:
                del self._optimizer.state[parameter]
        self._optimizer.state.update(self._loaded)
        self._loaded = {}


def _blank_state(
    optimizer: torch.optim.Optimizer,
    group: dict[str, Any],
    parameter: torch.Tensor,
    is_stored: Callable[[str], bool],
    name: str,
) -> dict[str, torch.Tensor]:
    """Tensors for the state that the optimizer would make in the parameter's first step.

    PyTorch has no call for that, so a copy of the optimizer takes a step on a small stand-in.
    """
    if not parameter.is_floating_point():
        return {}
    stand_in = torch.zeros([2] * parameter.dim(), dtype=parameter.dtype, device=parameter.device)
    stand_in.grad = torch.ones_like(stand_in)
    twin = object.__new__(type(optimizer))
    # A scheduler replaces the object's `step`, and hooks must not see this step.
    twin.__dict__ = {key: value for key, value in vars(optimizer).items() if key != "step"}
    twin._optimizer_step_pre_hooks, twin._optimizer_step_post_hooks = {}, {}
    twin.state, twin.param_groups = defaultdict(dict), [{**group, "params": [stand_in]}]
    twin.step()
    made = twin.state[stand_in]
    if not any(is_stored(f"{name}.{key}") for key in made):
        return {}

    def blank(value: object) -> object:
        if not isinstance(value, torch.Tensor) or value.dim() != stand_in.dim():
            return value
        if value.shape == stand_in.shape:
            return torch.zeros_like(parameter.detach(), dtype=value.dtype)
        # Adafactor keeps means over rows and over columns.
        sizes = zip(value.shape, parameter.shape, strict=True)
        return value.new_zeros([whole if size == 2 else size for size, whole in sizes])

    return {key: value if key == "step" else blank(value) for key, value in made.items()}
