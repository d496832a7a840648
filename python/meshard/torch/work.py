"""The handles of the backend's calls."""

import atexit
import itertools
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import cache
from types import FrameType

import torch
import torch.distributed as dist

from meshard._core import Request
from meshard.errors import Error

Tensors = list[torch.Tensor]
Copies = Sequence[tuple[torch.Tensor, torch.Tensor]]
"""Each from a staged result to the caller's tensor."""


def copy_out(copies: Copies) -> None:
    for source, target in copies:
        # Another thread may run this, outside the caller's inference mode.
        with torch.inference_mode(target.is_inference()):
            target.detach().copy_(source)


class _Completers:
    """Threads that complete futures. One starts only when all others are busy.

    A future's callbacks may communicate and wait, as DDP's hooks do, so they cannot run on
    meshard's progress thread. Python's own pools stop as soon as the main thread returns.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Callable[[], object]] = queue.SimpleQueue()
        self._changed = threading.Condition()
        self._threads = self._unfinished = 0
        self._is_closed = False
        atexit.register(self._close)

    def submit(self, job: Callable[[], object]) -> None:
        with self._changed:
            if self._is_closed:
                return
            self._jobs.put(job)
            self._unfinished += 1
            if self._unfinished > self._threads:
                self._threads += 1
                threading.Thread(target=self._serve, name="meshard-future", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._jobs.get()()
            with self._changed:
                self._unfinished -= 1
                self._changed.notify()

    def _close(self) -> None:
        """A thread that is inside PyTorch when the interpreter ends aborts the process."""
        with self._changed:
            # After an exception, a callback may wait for a call that never completes.
            self._changed.wait_for(lambda: self._unfinished == 0, timeout=5)
            self._is_closed = True


_completers = _Completers()


class _HookCallbacks(threading.local):
    """Keeps a thread's next collective behind the callbacks of its DDP communication hooks.

    Those callbacks may issue collectives from another thread, as PowerSGD's do. Without this wait,
    the order of the two threads' calls would depend on timing, and so differ between ranks.
    """

    def __init__(self) -> None:
        self._running: list[threading.Event] = []

    def add(self, have_run: threading.Event) -> None:
        self._running.append(have_run)

    def wait(self) -> None:
        while self._running:
            self._running.pop().wait()


hook_callbacks = _HookCallbacks()


def _is_in_python_hook(caller: FrameType | None) -> bool:
    """DDP's built-in all-reduce has no Python frame, and no callback that communicates."""
    in_backward = torch._C._current_graph_task_id() != -1
    return in_backward and caller is not None and caller.f_code.co_name != "_engine_run_backward"


class Work(dist.Work):
    """Requests on the host, and the copies that follow them whether or not anyone waits."""

    def __init__(
        self,
        requests: Sequence[Request],
        outputs: Tensors,
        copies: Copies = (),
        source: int | None = None,
    ) -> None:
        super().__init__()
        self.requests = requests
        self.outputs = outputs
        self.has_copies = bool(copies)
        self.was_waited_for = False
        self._copies = copies
        self._source = source
        self._lock = threading.Lock()
        self._future: torch.futures.Future[Tensors] | None = None
        if copies:
            _after_all(self.requests, lambda error: None if error else self._copy_out())

    def _copy_out(self) -> None:
        with self._lock:
            copies, self._copies = self._copies, ()
            copy_out(copies)

    def _join(self) -> None:
        for request in self.requests:
            request.wait()
        self._copy_out()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    seconds = timeout.total_seconds()
                    raise Error(f"the call was not complete within {seconds} s", "timeout")
                time.sleep(1e-4)
        self._join()
        self.was_waited_for = True
        return True

    def is_completed(self) -> bool:
        if not all(request.test() for request in self.requests):
            return False
        self._copy_out()
        return True

    def result(self) -> Tensors:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        message = self.requests[0].message if self.requests else None
        if message is not None:
            return message.source
        if self._source is None:
            raise Error("only a receive that is complete has a source rank", "misuse")
        return self._source

    def get_future(self) -> torch.futures.Future[Tensors]:
        if self._future is None:
            self._future = self._make_future(_is_in_python_hook(sys._getframe().f_back))
        return self._future

    def _make_future(self, is_for_hook: bool) -> torch.futures.Future[Tensors]:
        ended, have_run = torch.futures.Future(), threading.Event()
        if is_for_hook:
            hook_callbacks.add(have_run)

        def run_callbacks() -> None:
            try:
                ended.set_result(None)
            finally:
                have_run.set()

        # Only an exception from a callback marks a future as failed for PyTorch's C++ code.
        future = ended.then(lambda _: self.result())
        _after_all(self.requests, lambda _: _completers.submit(run_callbacks))
        return future


def _after_all(requests: Sequence[Request], action: Callable[[Error | None], object]) -> None:
    """`action` gets the error of the first request that has failed, or None."""
    errors: list[Error] = []
    remaining = itertools.count(len(requests) - 1, -1)

    def note(error: Error | None) -> None:
        errors.extend([error] if error else [])
        if next(remaining) == 0:
            action(errors[0] if errors else None)

    for request in requests:
        request.then(note)
    if not requests:
        action(None)


@cache
def side_stream(gpu: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(gpu)


class GpuWork(Work):
    """As with NCCL, a wait holds back the current stream and not the caller."""

    def __init__(
        self, requests: Sequence[Request], outputs: Tensors, copies: Copies, gpu: torch.device
    ) -> None:
        super().__init__(requests, outputs)
        self.has_copies = bool(copies)
        self._gpu = gpu
        stream = side_stream(gpu)
        with torch.cuda.stream(stream):
            for request in requests:
                request.wait_on(stream.cuda_stream)
            copy_out(copies)
            for tensor in (tensor for pair in copies for tensor in pair):
                tensor.record_stream(stream)
            self._done = stream.record_event()

    def _join(self) -> None:
        torch.cuda.current_stream(self._gpu).wait_event(self._done)

    def is_completed(self) -> bool:
        return super().is_completed() and self._done.query()

    def _make_future(self, is_for_hook: bool) -> torch.futures.Future[Tensors]:
        """It is complete at once, so that callbacks issue their calls in one order on all ranks."""
        future = torch.futures.Future(devices=[self._gpu])
        with torch.cuda.stream(side_stream(self._gpu)):
            future.set_result(self.outputs)
        return future


class JoinedWork(Work):
    """It is complete when all of some others are."""

    def __init__(self, works: Sequence[Work]) -> None:
        requests = [request for work in works for request in work.requests]
        super().__init__(requests, [output for work in works for output in work.outputs])
        self._works = works

    def _join(self) -> None:
        for work in self._works:
            work.wait()

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)
