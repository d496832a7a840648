"""meshard's fused optimizers, with the arguments of those in torch.optim."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from meshard import _core
from meshard._core import View
from meshard.errors import Error
from meshard.torch.model import ShardedModel, model_of
from meshard.torch.sharded_tensor import ShardedTensor
from meshard.torch.unit import Weight, weight_of
from meshard.torch.world import as_tensor

Parameters = Iterable[torch.Tensor] | Iterable[dict[str, Any]]
ParamGroup = dict[str, Any]


@dataclass
class _Part:
    """The parameters of one group that lie in one model."""

    group_index: int
    model: ShardedModel
    weights: list[Weight]
    native: Any
    settings: tuple[Any, ...]


class FusedOptimizer(torch.optim.Optimizer):
    """Updates each piece in one pass, in f32. Making it, and each step, is collective.

    A step also clears the gradients. If one is not finite on any rank, the step changes nothing and
    raises an Error with the code "not_finite" on all ranks.
    """

    _options_class: Callable[..., object]
    _moments: tuple[str, ...]
    state: dict[torch.Tensor, dict[str, torch.Tensor]]

    def __init__(self, params: Parameters, defaults: ParamGroup) -> None:
        self._parts: list[_Part] = []
        super().__init__(params, defaults)

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        """The arguments of `_options_class`."""
        raise NotImplementedError

    def _make_native(self, params: list[_core.Param], options: Any) -> object:
        raise NotImplementedError

    def _checked_settings(self, group: ParamGroup) -> tuple[Any, ...]:
        for option in ("amsgrad", "maximize"):
            if group.get(option):
                raise Error(f"meshard's fused optimizers have no {option}; use torch.optim")
        return self._settings(group)

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        by_model: dict[ShardedModel, list[Weight]] = {}
        for parameter in group["params"]:
            weight = weight_of(parameter)
            if weight is None or weight.sharded is not parameter:
                raise Error(
                    f"a parameter of shape {tuple(parameter.shape)} is not sharded; make the "
                    "optimizer after fully_shard, and give ignored parameters to torch.optim"
                )
            by_model.setdefault(model_of(weight.unit), []).append(weight)
        settings = self._checked_settings(group)
        for model, weights in by_model.items():
            model.gradients.follow_requires_grad()
            native = self._make_native([w.native for w in weights], self._options_class(*settings))
            self._parts.append(_Part(len(self.param_groups) - 1, model, weights, native, settings))
        self.expose_state()

    def _follow_settings(self, part: _Part) -> None:
        settings = self._checked_settings(self.param_groups[part.group_index])
        if settings != part.settings:
            options = self._options_class(*settings)
            part.native.set_options([weight.native for weight in part.weights], options)
            part.settings = settings

    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        with torch.enable_grad():
            loss = closure() if closure else None
        for part in self._parts:
            self._follow_settings(part)
            part.model.gradients.prepare_step(part.weights)
        for part in self._parts:
            part.model.gradients.step(part.weights, part.native.step)
        # The step has allocated moments for parameters that were unfrozen.
        if self._describe_needs() != self._exposed_for:
            self.expose_state()
        return loss

    def _describe_needs(self) -> list[object]:
        return [
            (
                bool(group.get("momentum")),
                [parameter.requires_grad for parameter in group["params"]],
            )
            for group in self.param_groups
        ]

    @property
    def state_keys(self) -> tuple[str, ...]:
        return ("step", "step_without_momentum", *self._moments)

    def expose_state(self, stored: Mapping[torch.Tensor, Iterable[str]] | None = None) -> None:
        """Collective if moments are missing. Make `state` show the scheduler's own memory.

        Before a load, `stored` has the keys of each parameter's state, which then get memory too.
        """
        self._exposed_for = self._describe_needs()
        for part in self._parts:
            self._follow_settings(part)
            if stored is not None:
                keys = {f"{w.name}.{k}" for w in part.weights for k in stored.get(w.sharded, ())}
                part.native.reserve(keys)
            views = part.native.state()
            for weight in part.weights:
                device, state = weight.unit.shard_device, {}
                for key in self.state_keys:
                    if view := views.get(f"{weight.name}.{key}"):
                        values = as_tensor(view, device)
                        is_moment = key in self._moments
                        sharding = weight.sharded.sharding
                        state[key] = ShardedTensor(values, sharding) if is_moment else values[0]
                if state:
                    self.state[weight.sharded] = state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """It copies the values, since the state's memory belongs to the scheduler."""
        own_state = self.state
        super().load_state_dict({**state_dict, "state": {}})
        self.state = own_state
        ids = (key for group in state_dict["param_groups"] for key in group["params"])
        parameters = (parameter for group in self.param_groups for parameter in group["params"])
        states = {p: state_dict["state"].get(i, {}) for p, i in zip(parameters, ids, strict=True)}
        self.expose_state(states)
        for parameter, stored in states.items():
            for key, tensor in self.state.get(parameter, {}).items():
                # torch.optim.SGD counts no steps, and has a momentum only after its first.
                absent = int(key == "step" and bool(stored))
                tensor.copy_(torch.as_tensor(stored.get(key, absent)))
        self.expose_state()


class AdamW(FusedOptimizer):
    """As torch.optim.AdamW."""

    _options_class = _core.AdamWOptions
    _moments = ("exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        del fused, foreach
        super().__init__(params, dict(lr=lr, betas=betas, eps=eps, weight_decay=weight_decay))  # noqa: C408

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        return (
            float(group["lr"]),
            *map(float, group["betas"]),
            group["eps"],
            group["weight_decay"],
        )

    def _make_native(self, params: list[_core.Param], options: _core.AdamWOptions) -> object:
        return _core.AdamW(params, options)


class SGD(FusedOptimizer):
    """As torch.optim.SGD."""

    _options_class = _core.SgdOptions
    _moments = ("momentum_buffer",)
    _NAMES = ("momentum", "dampening", "weight_decay", "nesterov")

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        fused: bool | None = None,
        foreach: bool | None = None,
    ) -> None:
        del fused, foreach
        values = (momentum, dampening, weight_decay, nesterov)
        super().__init__(params, {"lr": lr, **dict(zip(self._NAMES, values, strict=True))})

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        return (float(group["lr"]), *(group[name] for name in self._NAMES))

    def _make_native(self, params: list[_core.Param], options: _core.SgdOptions) -> object:
        return _core.Sgd(params, options)


class Muon(FusedOptimizer):
    """As torch.optim.Muon, but each matrix is orthogonalized on one rank, in `dtype`."""

    _options_class = _core.MuonOptions
    _moments = ("momentum_buffer",)

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315),
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        self._dtype = dtype
        defaults = {
            "lr": lr,
            "weight_decay": weight_decay,
            "momentum": momentum,
            "nesterov": nesterov,
            "ns_coefficients": ns_coefficients,
            "eps": eps,
            "ns_steps": ns_steps,
            "adjust_lr_fn": adjust_lr_fn,
        }
        super().__init__(params, defaults)

    def _settings(self, group: ParamGroup) -> tuple[Any, ...]:
        scaling = group["adjust_lr_fn"] or "original"
        if scaling not in ("original", "match_rms_adamw"):
            raise Error(f"adjust_lr_fn is {scaling!r}, but must be original or match_rms_adamw")
        return (
            float(group["lr"]),
            *(group[name] for name in ("weight_decay", "momentum", "nesterov")),
            _core.MuonScaling[scaling.upper()],
            *(group[name] for name in ("ns_steps", "ns_coefficients", "eps")),
        )

    def _make_native(self, params: list[_core.Param], options: _core.MuonOptions) -> object:
        return _core.Muon(params, options, _multiply, self._dtype)


def _multiply(
    left: View,
    right: View,
    output: View,
    transposes_left: bool,
    transposes_right: bool,
    alpha: float,
    beta: float,
) -> None:
    first, second = torch.from_dlpack(left), torch.from_dlpack(right)
    torch.from_dlpack(output).addmm_(
        first.T if transposes_left else first,
        second.T if transposes_right else second,
        alpha=alpha,
        beta=beta,
    )
