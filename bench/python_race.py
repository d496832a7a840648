"""Times Python functions against each other on all ranks of a job, in turns."""

import statistics
import time
from collections.abc import Callable, Mapping

import meshard
import numpy as np

ROUNDS = 7
SECONDS_A_TURN = 0.03


def race(world: meshard.Group, calls: Mapping[str, Callable[[], object]]) -> dict[str, float]:
    """The microseconds of each call: the slowest rank's mean in a turn, and the median of turns."""

    def turn(call: Callable[[], object], repeats: int) -> float:
        world.barrier()
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        seconds = np.array((time.perf_counter() - start) / repeats)
        world.all_reduce(seconds, op="max")
        return float(seconds)

    repeats = {}
    for name, call in calls.items():
        turn(call, 2)
        repeats[name] = max(2, int(SECONDS_A_TURN / turn(call, 3)))
    turns = [{name: turn(call, repeats[name]) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: 1e6 * statistics.median(each[name] for each in turns) for name in calls}


def describe_bytes(count: int) -> str:
    return next(f"{count >> shift} {unit}" for shift, unit in ((20, "MiB"), (10, "KiB"), (0, "B")) if count >> shift)
