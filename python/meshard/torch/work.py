"""The handles of the backend's calls."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

from meshard._core import Request
from meshard.errors import Error

# A future's callbacks may communicate and wait, as DDP's hooks do, so they cannot run on meshard's
# progress thread. The pool starts a thread only when all others are busy.
_completers = ThreadPoolExecutor(max_workers=256, thread_name_prefix="meshard-future")


class Work(dist.Work):
    """Requests that are under way, and the copies that must follow them."""

    def __init__(
        self,
        requests: Sequence[Request],
        outputs: list[torch.Tensor],
        copies: Sequence[Callable[[], object]] = (),
        gpu: torch.device | None = None,
        source: int | None = None,
    ) -> None:
        super().__init__()
        self.requests = requests
        self.outputs = outputs
        self._copies = copies
        self.gpu = gpu
        self._source = source
        self._lock = threading.Lock()
        self._future: torch.futures.Future[list[torch.Tensor]] | None = None

    @classmethod
    def joined(cls, works: Sequence["Work"]) -> "Work":
        """A handle that is complete when all of these are."""
        return cls(
            [request for work in works for request in work.requests],
            [output for work in works for output in work.outputs],
            [work.wait for work in works],
            works[0].gpu if works and all(work.gpu for work in works) else None,
        )

    def _copy_out(self) -> None:
        with self._lock:
            copies, self._copies = self._copies, ()
            for copy in copies:
                copy()

    def wait(self, timeout: timedelta | None = None) -> bool:
        """On a GPU, as with NCCL, it holds back the current stream and not the caller."""
        if timeout:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self.is_completed():
                if time.monotonic() > deadline:
                    seconds = timeout.total_seconds()
                    raise Error(f"the call was not complete within {seconds} s", "timeout")
                time.sleep(1e-4)
        for request in self.requests:
            if self.gpu is None:
                request.wait()
            else:
                request.wait_on(torch.cuda.current_stream(self.gpu).cuda_stream)
        self._copy_out()
        return True

    def is_completed(self) -> bool:
        if not all(request.test() for request in self.requests):
            return False
        self._copy_out()
        return True

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self.outputs

    def source_rank(self) -> int:
        message = self.requests[0].message if self.requests else None
        if message is not None:
            return message.source
        if self._source is None:
            raise Error("only a receive that is complete has a source rank", "misuse")
        return self._source

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        if self._future is not None:
            return self._future
        ended = torch.futures.Future(devices=[self.gpu] if self.gpu else None)
        # Only an exception from a callback marks a future as failed for PyTorch's C++ code.
        self._future = ended.then(lambda _: self.result())
        pending = list(self.requests)

        def follow_next(_error: Error | None = None) -> None:
            if pending:
                pending.pop().then(follow_next)
            else:
                _completers.submit(ended.set_result, None)

        follow_next()
        return self._future
