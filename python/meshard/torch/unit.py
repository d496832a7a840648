"""The parameters that one call of fully_shard takes over, which are gathered together."""

import hashlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NoReturn

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy

from meshard import _core
from meshard.errors import Error
from meshard.torch.data_mesh import DataMesh
from meshard.torch.sharded_tensor import ShardedTensor, Sharding

if TYPE_CHECKING:
    from meshard.torch.model import ShardedModel

Location = tuple[nn.Module, str]

TRAINABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)

# The attribute under which a sharded parameter, and the one that it replaced, name their Weight.
_WEIGHT = "_meshard_weight"


def weight_of(parameter: torch.Tensor) -> "Weight | None":
    return getattr(parameter, _WEIGHT, None)


class CheckedParameter(nn.Parameter):
    """Its version also counts the changes that are made through `data`."""

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self.detach().copy_(value.detach())


class Weight:
    """One parameter in its two forms: sharded between passes, and gathered during them."""

    def __init__(self, unit: "Unit", original: nn.Parameter, name: str) -> None:
        self.unit = unit
        self.name = name
        self.shape = original.shape
        self.stored_dtype = original.dtype
        self.gathered_dtype = unit.gathered_dtype(original)
        self.was_trainable = original.requires_grad
        """When it was sharded. That decides which parameters share a buffer, and so the pieces."""
        self.locations: list[Location] = []
        self.sharded: ShardedTensor
        self.shown: torch.Tensor | None = None
        self.native: _core.Param
        self._copy_version: int | None = None

    def add_to(self, unit: _core.Unit) -> _core.Param:
        return unit.add(
            self.name, self.shape, self.stored_dtype, self.gathered_dtype, self.was_trainable
        )

    def shard(self, original: nn.Parameter, sharding: Sharding, device: torch.device) -> None:
        piece = torch.empty(sharding.count, dtype=original.dtype, device=device)
        if not original.is_meta:
            piece.copy_(sharding.piece_of(original.detach()))
        else:
            # A weight that is neither initialized nor loaded then shows in the first loss.
            piece.fill_(float("nan") if piece.is_floating_point() else 0)
        has_gradient = piece.is_floating_point()
        self.sharded = nn.Parameter(ShardedTensor(piece, sharding), requires_grad=has_gradient)
        if has_gradient:
            self.sharded.register_hook(_refusal(self.name))
        self.sharded.requires_grad_(original.requires_grad)
        self.sharded.__dict__.update({**vars(original), **vars(self.sharded), _WEIGHT: self})
        setattr(original, _WEIGHT, self)

    def show(self, parameter: torch.Tensor | None) -> None:
        """Make the modules see that tensor as this parameter."""
        for module, name in self.locations:
            module._parameters[name] = parameter
        self.shown = parameter

    def check_not_replaced(self) -> None:
        if any(module._parameters.get(name) is not self.shown for module, name in self.locations):
            raise Error(
                f'the parameter "{self.name}" was replaced after fully_shard; tie and replace '
                "parameters before it, or copy values into them",
                "misuse",
            )

    def show_copy(self) -> None:
        """Collective. For FSDPModule.unshard."""
        with torch.inference_mode(False):
            whole = self.sharded.full_tensor().to(self.unit.mesh.device, self.gathered_dtype)
            copy = CheckedParameter(whole, requires_grad=self.sharded.requires_grad)
        if copy.requires_grad:
            copy.register_hook(_refusal(self.name))
        self.show(copy)
        self._copy_version = copy._version

    def drop_copy(self) -> None:
        """Keeps what the script has written to the copy."""
        if self._copy_version is None or self.shown is None:
            return
        if self.shown._version != self._copy_version:
            self.sharded.detach().copy_(self.shown.detach())
        self._copy_version = None
        self.show(self.sharded)


def _refusal(name: str) -> Callable[[torch.Tensor], NoReturn]:
    def refuse(_gradient: torch.Tensor) -> NoReturn:
        raise Error(
            f'the loss uses the parameter "{name}" outside a call of the module that was sharded '
            "with it, so its gradient cannot be reduced; call that module, and not its forward, "
            "or shard the parameter with a module around that use, or use "
            "register_fsdp_forward_method",
            "misuse",
        )

    return refuse


class Unit:
    """Until a model is built from it, its pieces lie in PyTorch's memory."""

    def __init__(
        self,
        modules: Sequence[nn.Module],
        mesh: DataMesh,
        policy: MixedPrecisionPolicy,
        reshard_after_forward: bool | int | None,
        offloads: bool,
    ) -> None:
        self.modules = modules
        self.mesh = mesh
        self.policy = policy
        self.reshard_after_forward = reshard_after_forward
        self.offloads = offloads and mesh.device.type == "cuda"
        self.parent: Unit | None = None
        self.children: list[Unit] = []
        self.weights: list[Weight] = []
        """All that its modules use, also those that another unit owns."""
        self.ignored: set[nn.Parameter] = set()

        self.model: ShardedModel | None = None
        self.native: _core.Unit
        self.name = type(modules[0]).__name__

        self.prefetch = 1
        self.reduces_gradients = True
        self.reduces_over_replicas = True
        self.gradient_divisor: float | None = None

    @property
    def shard_device(self) -> torch.device:
        return torch.device("cpu") if self.offloads else self.mesh.device

    def gathered_dtype(self, parameter: nn.Parameter) -> torch.dtype:
        override = getattr(self.policy, "param_dtype_override_fn", None)
        wanted = (override and override(parameter)) or self.policy.param_dtype
        is_cast = parameter.dtype in TRAINABLE_DTYPES
        return wanted if wanted and is_cast else parameter.dtype

    def lineage(self) -> list["Unit"]:
        """This unit, and those around it, the outermost last."""
        return [self, *self.parent.lineage()] if self.parent else [self]

    def level(self) -> int:
        return max((child.level() + 1 for child in self.children), default=0)

    def new_native_model(self, prefetch: int = 1) -> _core.Fsdp:
        device = self.mesh.device
        stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0
        return _core.Fsdp(self.mesh.mesh, ["replicate"], prefetch, self.offloads, stream)

    def take(self, found: Sequence[tuple[str, Location, nn.Parameter]]) -> None:
        """Replace these parameters, which are given with their names, by sharded ones."""
        new: dict[nn.Parameter, Weight] = {}
        for name, _, parameter in found:
            if weight_of(parameter) is None and parameter not in new:
                new[parameter] = Weight(self, parameter, name)

        # Where the pieces lie does not depend on the other units, so a model of this one tells.
        trial = self.new_native_model()
        native = trial.add_unit(self.name, True, False, False, 0)
        for weight in new.values():
            weight.add_to(native)
        # Parameters of one kind share a buffer. Which kind that is does not move their pieces.
        kinds = [(w.stored_dtype, w.gathered_dtype, w.was_trainable) for w in new.values()]
        facts = [
            (weight.shape, weight.stored_dtype.itemsize == 1, kinds.index(kind))
            for weight, kind in zip(new.values(), kinds, strict=True)
        ]
        digest = hashlib.sha256(repr(facts).encode()).digest()
        for index, (original, piece) in enumerate(zip(new, trial.pieces(), strict=True)):
            key = (id(self.mesh), digest, index)
            sharding = Sharding(key, self.mesh.shards, original.shape, *piece)
            new[original].shard(original, sharding, self.shard_device)

        for _, location, parameter in found:
            weight = getattr(parameter, _WEIGHT)
            weight.locations.append(location)
            weight.show(weight.sharded)
        self.weights = list(dict.fromkeys(getattr(parameter, _WEIGHT) for *_, parameter in found))
