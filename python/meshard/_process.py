"""Makes an uncaught exception on one rank end the whole job."""

import atexit
import sys
import threading
import traceback
from pathlib import Path
from types import TracebackType

from meshard import _core
from meshard.errors import Error

has_uncaught_exception = False


def describe(error: BaseException) -> str:
    """One line for other ranks: the exception, and where it was raised."""
    text = traceback.format_exception_only(error)[-1 if isinstance(error, SyntaxError) else 0]
    line = text.strip().splitlines()[0].encode(errors="backslashreplace").decode()
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, Error) or not frames:
        return line.removeprefix("meshard.errors.Error: ")
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}"
    return f"{line} ({place.encode(errors='backslashreplace').decode()})"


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
            # Thousands of ranks would each print the same error as the one that caused it.
            if is_consequence and str(error).splitlines()[0].count("the job is ending: "):
                return
        earlier_hook(kind, error, trace)

    sys.excepthook = end_job
    atexit.register(_core.stop_entering_python)
    _core.set_error_class(Error)
    _core.skip_frames_in(f"{Path(__file__).parent}/")
