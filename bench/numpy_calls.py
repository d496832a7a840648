#!/usr/bin/env python3
"""Time collectives on NumPy arrays in meshard and in mpi4py, in one job. Start it with mpirun.

A size is that of the larger array. `meshard-bench` gives the same calls' times from C++.
"""

import argparse
import sys

import meshard
import numpy as np
from mpi4py import MPI
from python_race import describe_bytes, race

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter")


def measure(world: meshard.Group, operation: str, count: int) -> dict[str, float]:
    part = count // world.size
    mpi_name, inputs, outputs = {
        "all_reduce": ("Allreduce", count, count),
        "all_gather": ("Allgather", part, count),
        "reduce_scatter": ("Reduce_scatter_block", count, part),
    }[operation]
    ours, theirs = getattr(world, operation), getattr(MPI.COMM_WORLD, mpi_name)
    values = (np.arange(inputs) % 251 + world.rank).astype("float32")
    result, expected = np.zeros(outputs, "float32"), np.ones(outputs, "float32")
    ours(values, result)
    theirs(values, expected)
    if not np.array_equal(result, expected):
        sys.exit(f"error: the two results of {operation} differ for {count} elements")
    calls = {"meshard": lambda: ours(values, result), "mpi4py": lambda: theirs(values, result)}
    return race(world, calls, lambda: values.fill(1), 4 * count)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with meshard.Context(MPI.COMM_WORLD) as context:
        world = context.world
        for operation in OPERATIONS:
            for shift in (6, *range(12, 28)):
                count = max((1 << shift) // 4 // world.size, 1) * world.size
                times = measure(world, operation, count)
                if world.rank == 0:
                    shown = "  ".join(f"{name} {value:9.2f}" for name, value in times.items())
                    ratio = times["mpi4py"] / times["meshard"]
                    print(f"{operation} {describe_bytes(1 << shift):>8}  µs: {shown}  {ratio:.2f}x")


if __name__ == "__main__":
    main()
