"""The end of a rank's process. An uncaught exception on one rank ends the whole job."""

import atexit
import functools
import multiprocessing.util
import sys
import threading
import traceback
from pathlib import Path
from types import TracebackType

from meshard import _core
from meshard.errors import Error

has_uncaught_exception = False

# Python waits for its other threads before it exits, while the other ranks wait for this one.
_SECONDS_FOR_THREADS = 5


def describe(error: BaseException) -> str:
    """One line for other ranks: the exception, and where it was raised."""
    text = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    line = text.strip().splitlines()[0].encode(errors="backslashreplace").decode()
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, Error) or not frames:
        return line.removeprefix("meshard.errors.Error: ")
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return f"{line} ({place.encode(errors='backslashreplace').decode()})"


def _other_threads_block_the_exit() -> bool:
    return any(not t.daemon and t is not threading.main_thread() for t in threading.enumerate())


def _abort_if_still_blocked() -> None:
    if _other_threads_block_the_exit():
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        _core.abort_if_uncaught()


@functools.cache
def finish_saves_of_forked_rank() -> None:
    """A forked child of multiprocessing runs that module's finalizers, but no exit handlers."""
    if multiprocessing.parent_process() and multiprocessing.get_start_method() != "spawn":
        multiprocessing.util.Finalize(None, _core.finish_saves, exitpriority=1)


def install_hooks() -> None:
    earlier_hook = sys.excepthook

    def end_job(
        kind: type[BaseException], error: BaseException, trace: TracebackType | None
    ) -> None:
        global has_uncaught_exception
        is_consequence = isinstance(error, Error) and error.code == "peer_failed"
        # An interactive session goes on after an exception.
        is_interactive = hasattr(sys, "ps1") or sys.flags.inspect
        if not is_interactive and threading.current_thread() is threading.main_thread():
            has_uncaught_exception = True
            _core.abort_at_exit(describe(error), is_consequence)
            if _other_threads_block_the_exit():
                timer = threading.Timer(_SECONDS_FOR_THREADS, _abort_if_still_blocked)
                timer.daemon = True
                timer.start()
            # Thousands of ranks would each print the same error as the one that caused it.
            if is_consequence and str(error).splitlines()[0].count("the job is ending: "):
                return
        earlier_hook(kind, error, trace)

    sys.excepthook = end_job
    atexit.register(_core.stop_entering_python)
    _core.set_error_class(Error)
    _core.skip_frames_in(f"{Path(__file__).parent}/")
