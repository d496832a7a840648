"""A tree of units on meshard's scheduler, and the passes that autograd needs of it.

Autograd runs its nodes in the reverse of the order in which forward made them. So when the gradient
of a call's output arrives, all calls that began after that call are done, and their passes can end.
"""

import ctypes
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from meshard import _core
from meshard.errors import Error
from meshard.torch import direct_gradients
from meshard.torch.gathered import GatheredWeights
from meshard.torch.gradients import Gradients
from meshard.torch.nested import map_tensors, tensors_in
from meshard.torch.unit import Unit, Weight, weight_of
from meshard.torch.world import as_tensor


@torch.compiler.disable
def model_of(unit: Unit) -> "ShardedModel":
    """Collective at the first call, which builds the model of the outermost unit."""
    return unit.model or ShardedModel(unit.lineage()[-1])


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


class ShardedModel:
    def __init__(self, root: Unit) -> None:
        self.mesh = root.mesh
        self.units = _units_in_order(root)
        self._check(root)
        self.native = root.new_native_model(max(unit.prefetch for unit in self.units))
        self._stream = self._current_stream()
        self.weights = self._describe(root)
        self.native.build()
        with torch.inference_mode(False):
            self._move_pieces()
        self.gradients = Gradients(self.native, self.mesh, self.weights)
        self.gathered = GatheredWeights(self._watch_gradient)
        for unit in self.units:
            unit.model = self

        self._calls: list[Unit] = []
        """The calls of forward that are under way, the outermost first."""
        self._forward_passes: Counter[Unit] = Counter()
        self._backward_passes: dict[Unit, _core.Pass] = {}
        self._suspended: list[Unit] = []
        self._is_in_backward = False
        self._sync = _core.GradSync.ALL
        self._divisor: float | None = None
        self._copies_may_be_stale = False
        self._written: set[Unit] = set()
        """Those whose pieces the script has changed since their copies were last dropped."""
        self._needs_recovery = False
        self._has_run = False
        for weight in self.weights:
            self._watch_writes(weight)

    def _check(self, root: Unit) -> None:
        for unit in self.units:
            if unit.mesh is not root.mesh or unit.offloads != root.offloads:
                raise Error(
                    f"{unit.name} and {root.name} were sharded with different meshes or offload "
                    "policies, but meshard needs one of each for a whole model"
                )
            for weight in unit.weights:
                weight.drop_copy()
                weight.check_not_replaced()
                if weight.unit not in self.units:
                    raise Error(
                        f'"{weight.name}" of {weight.unit.name} is tied to a parameter of '
                        f"{unit.name}; call fully_shard on a module that holds both before you "
                        "run them or make an optimizer"
                    )

    def _describe(self, root: Unit) -> list[Weight]:
        top = root.modules[0] if len(root.modules) == 1 else nn.ModuleList(root.modules)
        paths = {module: path for path, module in top.named_modules()}
        for name, parameter in top.named_parameters():
            if weight := weight_of(parameter):
                weight.name = name
            elif parameter.requires_grad and not any(parameter in u.ignored for u in self.units):
                raise Error(
                    f'the parameter "{name}" was added after fully_shard, so its gradient would '
                    "not be reduced; add it before",
                    "misuse",
                )
        weights = []
        for unit in self.units:
            unit.name = paths[unit.modules[0]] or "(root)"
            choice = unit.reshard_after_forward
            unit.native = self.native.add_unit(
                unit.name,
                reshards=choice is not False,
                within_node=type(choice) is int,
                encloses=unit is root and choice is not True,
                level=unit.level(),
            )
            for weight in unit.weights:
                if weight.unit is unit:
                    weight.native = weight.add_to(unit.native)
                    weights.append(weight)
        for unit in self.units:
            for weight in unit.weights:
                if weight.unit is not unit:
                    unit.native.uses(weight.native)
        return weights

    def _move_pieces(self) -> None:
        for weight in self.weights:
            piece = weight.sharded.piece
            # The tensor stays the same object, which earlier state dicts share.
            piece.data = as_tensor(weight.native.shard(), piece.device).copy_(piece)
        # The allocators would keep the memory of the old pieces, which meshard's cannot reuse.
        ctypes.CDLL(None).malloc_trim(0)
        if self.mesh.device.type == "cuda":
            torch.cuda.empty_cache()

    def _watch_writes(self, weight: Weight) -> None:
        model_reference, unit_reference = weakref.ref(self), weakref.ref(weight.unit)

        def note_write() -> None:
            model, unit = model_reference(), unit_reference()
            if model and unit:
                model._written.add(unit)
                if unit.offloads:
                    # This waits for the copies to the GPU that still read the pieces.
                    unit.weights[0].native.shard()

        weight.sharded.watch_writes(note_write)

    def _current_stream(self) -> object:
        device = self.mesh.device
        return torch.cuda.current_stream(device) if device.type == "cuda" else None

    # Forward

    # torch.compile must compile `function` alone. It would take up each Python frame below this
    # one, so the work before and after is in methods that turn it off for all that they call.
    @torch.compiler.disable(recursive=False)
    def call(
        self,
        unit: Unit,
        function: Callable[..., object],
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> object:
        """Run a module's function with the unit gathered."""
        args, kwargs = self._begin_call(unit, args, kwargs)
        try:
            first_node = torch.autograd._get_sequence_nr()
            return self._take_output(unit, function(*args, **kwargs), first_node)
        finally:
            self._end_forward(unit)

    @torch.compiler.disable
    def _begin_call(
        self, unit: Unit, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[Sequence[Any], dict[str, Any]]:
        if not self._calls and not _in_backward():
            self._start_forward()
        policy = unit.policy
        if unit.parent is None and self._stream is not None:
            args, kwargs = map_tensors(lambda t: t.to(self.mesh.device), (args, kwargs))
        if policy.cast_forward_inputs and policy.param_dtype:
            args, kwargs = _cast((args, kwargs), policy.param_dtype)
        self._begin_forward(unit)
        return args, kwargs

    @torch.compiler.disable
    def _take_output(self, unit: Unit, output: object, first_node: int) -> object:
        output = map_tensors(lambda tensor: self._copy_if_weight(unit, tensor), output)
        if torch.is_grad_enabled():
            self._watch_outputs(output, first_node)
        return _cast(output, unit.policy.output_dtype) if unit.policy.output_dtype else output

    def _start_forward(self) -> None:
        if self._current_stream() != self._stream:
            raise Error("a sharded model must run on the CUDA stream of its first call", "misuse")
        if self._needs_recovery:
            self.recover()
        # Replicas that were initialized from different seeds would never become equal.
        if not self._has_run and self.mesh.replicas.size > 1:
            for weight in self.weights:
                weight.drop_copy()
                self.mesh.replicas.broadcast(weight.sharded.piece, root=0)
        self._has_run = True
        self.gradients.follow_requires_grad()
        # A backward pass ends by dropping all gathered copies. Without one, the script may have
        # changed a weight in a way that is not seen here, such as through to_local().
        if self._copies_may_be_stale or self._written:
            self.native.invalidate()
            self._written.clear()
        self._copies_may_be_stale = True

    def _prepare_pass(self, unit: Unit) -> None:
        for weight in unit.weights:
            weight.check_not_replaced()
            weight.drop_copy()
        # As when a model updates a moving average in its forward, after the prefetch.
        for owner in dict.fromkeys(w.unit for w in unit.weights if w.unit in self._written):
            if not any(self.gathered.is_shown(weight) for weight in owner.weights):
                owner.native.release()
                self._written.remove(owner)

    def _begin_forward(self, unit: Unit) -> None:
        if not self._forward_passes[unit]:
            self._prepare_pass(unit)
            try:
                opened = unit.native.begin_forward()
            except Error as error:
                # A recomputation of several units needs the slot of one that is in backward.
                others = self._passes_apart_from([*self._calls, unit])
                if error.code != "misuse" or not others:
                    raise
                for other in others:
                    self._end_backward(other)
                self._suspended += others
                opened = unit.native.begin_forward()
            self.gathered.show(unit, opened)
        self._forward_passes[unit] += 1
        self._calls.append(unit)

    @torch.compiler.disable
    def _end_forward(self, unit: Unit) -> None:
        self._calls.pop()
        self._forward_passes[unit] -= 1
        if not self._forward_passes[unit]:
            unit.native.end_forward()
            self.gathered.hide(unit)
        if not self._calls:
            while self._suspended:
                self._begin_backward(self._suspended.pop(0))

    def _copy_if_weight(self, unit: Unit, tensor: torch.Tensor) -> torch.Tensor:
        """A module may return a slice of its weight, whose memory goes to the next unit."""
        return tensor.clone() if self.gathered.is_view_of_weight(unit, tensor) else tensor

    def _watch_outputs(self, output: object, first_node: int) -> None:
        units = tuple(self._calls)
        for tensor in tensors_in(output, set()):
            # An operation in place on a view bypasses the view's node, but not that of its base.
            for node in (tensor.grad_fn, getattr(tensor._base, "grad_fn", None)):
                # An older node belongs to an input that was passed through.
                if node is not None and node._sequence_nr() >= first_node:
                    node.register_prehook(lambda _gradients: self.open_backward(units))

    # Backward

    def open_backward(self, units: Sequence[Unit]) -> None:
        """Autograd is about to run nodes of the last of these nested calls."""
        if not self._is_in_backward:
            self._start_backward()
        if all(unit in self._backward_passes for unit in units):
            return
        for other in self._passes_apart_from(units):
            self._end_backward(other)
        for unit in units:
            self._begin_backward(unit)

    def _start_backward(self) -> None:
        if self._needs_recovery:
            self.recover()
        self.gradients.drop_cleared()
        self.gradients.follow_requires_grad()
        self._sync = _core.GradSync.ALL
        if not all(unit.reduces_gradients for unit in self.units):
            self.native.enable_local_accumulation()
            self._sync = _core.GradSync.NONE
        elif self.mesh.replicas.size > 1 and not all(u.reduces_over_replicas for u in self.units):
            self._sync = _core.GradSync.SHARDS
        self.native.set_grad_sync(self._sync)
        divisors = {unit.gradient_divisor for unit in self.units} - {None}
        if len(divisors) > 1:
            raise Error(f"a model has one gradient divide factor, but was given {divisors}")
        if divisors and (divisor := divisors.pop()) is not None and divisor != self._divisor:
            self.native.set_grad_divisor(divisor)
            self._divisor = divisor
        self._is_in_backward = True
        torch.autograd.Variable._execution_engine.queue_callback(_AtEndOfBackward(self))

    def _passes_apart_from(self, units: Sequence[Unit]) -> list[Unit]:
        kept = {outer for unit in units for outer in unit.lineage()}
        return [unit for unit in reversed(self._backward_passes) if unit not in kept]

    def _begin_backward(self, unit: Unit) -> None:
        if unit not in self._backward_passes:
            self._prepare_pass(unit)
            self._backward_passes[unit] = unit.native.begin_backward()
            self.gathered.show(unit, self._backward_passes[unit])

    def _end_backward(self, unit: Unit) -> None:
        unit.native.end_backward()
        del self._backward_passes[unit]
        self.gathered.hide(unit)

    def _backward_pass_for(self, weight: Weight) -> _core.Pass:
        for unit, opened in reversed(self._backward_passes.items()):
            if weight in unit.weights:
                return opened
        raise Error(
            f'backward has reached "{weight.name}" before any output of its module, so that weight '
            "was not gathered; return every tensor that the loss uses from the module's forward",
            "misuse",
        )

    def _watch_gradient(self, weight: Weight, parameter: nn.Parameter) -> None:
        # The garbage collector cannot follow a cycle through autograd's hooks.
        model_reference, weight_reference = weakref.ref(self), weakref.ref(weight)

        def target(may_overwrite: bool) -> tuple[torch.Tensor, bool]:
            model, weight = model_reference(), weight_reference()
            if model is None or weight is None:
                raise Error("backward has reached a sharded model that no longer exists", "misuse")
            return model.gradients.target(weight, model._backward_pass_for(weight), may_overwrite)

        def move_gradient(parameter: nn.Parameter) -> None:
            gradient, parameter.grad = parameter.grad, None
            if gradient is not None:
                memory, is_empty = target(not gradient.is_sparse)
                (memory.copy_ if is_empty else memory.add_)(gradient.detach())

        parameter.register_post_accumulate_grad_hook(move_gradient)
        direct_gradients.set_target(parameter, target)

    def finish_backward(self) -> None:
        for unit in list(reversed(self._backward_passes)):
            self._end_backward(unit)
        self.native.finish_backward()
        self._is_in_backward = False
        self._copies_may_be_stale = False
        if self._sync == _core.GradSync.ALL:
            self.gradients.publish()
        else:
            self.gradients.are_unreduced = True

    def abandon_backward(self) -> None:
        """Local. Close the passes of a backward that has raised, and show the pieces again."""
        self.native.cancel_passes()
        while self._backward_passes:
            self.gathered.hide(self._backward_passes.popitem()[0])
        self._suspended.clear()
        self._is_in_backward = False
        self._needs_recovery = self._copies_may_be_stale = True

    def recover(self) -> None:
        """Collective. Drop the gradients, which such a backward has left incomplete."""
        self.gradients.drop_all()
        self._needs_recovery = False


class _AtEndOfBackward:
    """Autograd calls it when backward is done, and drops it uncalled after an exception."""

    def __init__(self, model: ShardedModel) -> None:
        self._model: ShardedModel | None = model

    def __call__(self) -> None:
        if self._model:
            self._model.finish_backward()
            self._model = None

    def __del__(self) -> None:
        if self._model:
            self._model.abandon_backward()


def _units_in_order(root: Unit) -> list[Unit]:
    """Each before the units inside it, which is the usual order of forward."""
    return [root, *(unit for child in root.children for unit in _units_in_order(child))]


def _cast(nested: Any, dtype: torch.dtype) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, nested)
