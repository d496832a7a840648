"""Times Python functions against each other on all ranks of a job, in turns."""

import time
from collections.abc import Callable, Mapping

import meshard
import numpy as np

Call = Callable[[], object]

# Enough for meshard to finish choosing its protocol for a size.
WARM_UP = 40


def race(
    world: meshard.Group, calls: Mapping[str, Call], write_inputs: Call, size: int
) -> dict[str, float]:
    """The microseconds of each function, by the method of meshard-bench.

    Calls are timed one at a time, after a barrier. A time is the slowest rank's, and the median of
    the calls. Inputs are rewritten before each, since unchanged ones stay in the readers' caches.
    """
    warm_up, repeats = (WARM_UP, 200) if size <= 1 << 20 else (WARM_UP // 4, 15)
    seconds = np.empty((warm_up + repeats, len(calls)))
    for repeat in range(len(seconds)):
        for index, call in enumerate(calls.values()):
            write_inputs()
            world.barrier()
            start = time.perf_counter()
            call()
            seconds[repeat, index] = time.perf_counter() - start
    world.all_reduce(seconds, op="max")
    return dict(zip(calls, 1e6 * np.median(seconds[warm_up:], axis=0), strict=True))


def describe_bytes(count: int) -> str:
    return next(
        f"{count >> shift} {unit}"
        for shift, unit in ((20, "MiB"), (10, "KiB"), (0, "B"))
        if count >> shift
    )
