"""The gathered form of a model's parameters, which modules see while a pass is open."""

from collections import Counter
from collections.abc import Callable

import torch
from torch import nn

from meshard import _core
from meshard.errors import Error
from meshard.torch.unit import CheckedParameter, Unit, Weight
from meshard.torch.world import as_tensor

# Outside its passes a weight's memory holds another unit. The weight then has the second version,
# so autograd raises an error instead of computing with those values.
_PRESENT, _ABSENT = 0, 1


class GatheredWeights:
    """Each lies at one address for life, so the tensors that autograd saves stay valid."""

    def __init__(self, watch_gradient: Callable[[Weight, nn.Parameter], None]) -> None:
        self._watch_gradient = watch_gradient
        self._parameters: dict[Weight, nn.Parameter] = {}
        self._addresses: dict[Weight, int] = {}
        self._users: Counter[Weight] = Counter()

    def show(self, unit: Unit, opened: _core.Pass) -> None:
        for weight in unit.weights:
            self._users[weight] += 1
            if self._users[weight] > 1:
                continue
            parameter = self._parameters.get(weight)
            # cuDNN's recurrent layers move their weights into a buffer of their own.
            if parameter is None or parameter.data_ptr() != self._addresses[weight]:
                parameter = self._wrap(weight, opened)
            if parameter.requires_grad != weight.sharded.requires_grad:
                parameter.requires_grad_(weight.sharded.requires_grad)
            torch._C._autograd._unsafe_set_version_counter((parameter,), (_PRESENT,))
            weight.show(parameter)

    def hide(self, unit: Unit) -> None:
        changed = None
        for weight in unit.weights:
            self._users[weight] -= 1
            if self._users[weight] > 0:
                continue
            parameter = self._parameters[weight]
            if parameter.data_ptr() == self._addresses[weight]:
                changed = weight if parameter._version != _PRESENT else changed
                torch._C._autograd._unsafe_set_version_counter((parameter,), (_ABSENT,))
            weight.show(weight.sharded)
        if changed:
            raise Error(
                f'"{changed.name}" was changed in place during a pass, but the ranks of a node '
                "share that copy, and the change would be lost; change it between steps, or "
                "pass it to fully_shard in ignored_params",
                "misuse",
            )

    def is_shown(self, weight: Weight) -> bool:
        return self._users[weight] > 0

    def is_view_of_weight(self, unit: Unit, tensor: torch.Tensor) -> bool:
        if (
            type(tensor) not in (torch.Tensor, CheckedParameter)
            or tensor.layout is not torch.strided
        ):
            return False
        address = tensor.untyped_storage().data_ptr()
        return any(address == self._addresses[weight] for weight in unit.weights)

    def _wrap(self, weight: Weight, opened: _core.Pass) -> nn.Parameter:
        with torch.inference_mode(False):
            values = as_tensor(opened.value(weight.native), weight.unit.mesh.device)
            parameter = CheckedParameter(values, requires_grad=values.is_floating_point())
            if parameter.requires_grad:
                self._watch_gradient(weight, parameter)
        self._parameters[weight] = parameter
        self._addresses[weight] = parameter.data_ptr()
        return parameter
