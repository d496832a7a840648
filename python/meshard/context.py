"""The context, from which all groups and meshes come."""

from types import TracebackType
from typing import TypeVar

from meshard import _core, _launcher, _process
from meshard.errors import Error
from meshard.typing import Device, MpiComm

_Self = TypeVar("_Self", bound="Context")


class Context(_core.Context):
    """The library's state for one set of ranks. Making and closing one is collective.

    It works on `comm`, a communicator of mpi4py, or else on all ranks. If MPI is not running, the
    context starts it. With `device="cuda"` each rank takes a GPU: `gpu`, or else the one that
    matches its place on its machine.

    `timeout` is the most seconds that a rank waits for another, by default 600. `end_timeout`
    replaces it for the wait at the context's end. `math.inf` turns a limit off.

    A context stays open until `close()`, the end of a `with` block, or the end of the program. If
    an exception leaves the `with` block, the other ranks get an Error with its message.
    """

    def __init__(
        self,
        comm: MpiComm | None = None,
        *,
        device: Device = "cpu",
        gpu: int | None = None,
        timeout: float | None = None,
        end_timeout: float | None = None,
        name: str = "",
    ) -> None:
        if comm is not None:
            _check_same_mpi()
        elif _launcher.is_under_torchrun():
            from meshard.torch.world import start_mpi

            start_mpi()
        else:
            _launcher.start_mpi()
        _process.finish_saves_of_forked_rank()
        handle = None if comm is None else comm.py2f()
        super().__init__(handle, device, gpu, timeout, end_timeout, name)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            self.close()
        else:
            self.fail(_process.describe(error))


def _check_same_mpi() -> None:
    if not _core.mpi_has_started():
        raise Error(
            f"the communicator is not from meshard's MPI ({_launcher.mpi_name()}), which is not "
            "running; initialize mpi4py first, and build both packages against the same MPI",
            "mpi",
        )
