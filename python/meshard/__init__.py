"""Collectives, sharded tensors and checkpoints for programs launched with mpirun.

    import meshard, numpy

    with meshard.Context() as context:
        values = numpy.ones(1024, dtype="float32")
        context.world.all_reduce(values)

FSDP and the `torch.distributed` backend are in `meshard.torch`.
"""

from meshard import _libraries  # noqa: F401, I001 - it must run before the extension is loaded
from meshard import _core, _process
from meshard._core import (
    ANY_SOURCE,
    ANY_TAG,
    Box,
    DistTensor,
    Ghosts,
    Group,
    HaloExchange,
    LoadReport,
    Mapping,
    Mesh,
    MessageInfo,
    PendingSave,
    Preemption,
    Request,
    TensorInfo,
    View,
    box_of,
    choose_grid,
    list_tensors,
)
from meshard.checkpoint import Series, load, save, save_async
from meshard.context import Context
from meshard.errors import Error
from meshard.state_dict import StateDict, StateEntry, Stateful

__version__: str = _core.version

__all__ = [
    "ANY_SOURCE",
    "ANY_TAG",
    "Box",
    "Context",
    "DistTensor",
    "Error",
    "Ghosts",
    "Group",
    "HaloExchange",
    "LoadReport",
    "Mapping",
    "Mesh",
    "MessageInfo",
    "PendingSave",
    "Preemption",
    "Request",
    "Series",
    "StateDict",
    "StateEntry",
    "Stateful",
    "TensorInfo",
    "View",
    "box_of",
    "choose_grid",
    "list_tensors",
    "load",
    "save",
    "save_async",
]

_process.install_hooks()
