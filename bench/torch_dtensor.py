#!/usr/bin/env python3
"""The peer of `meshard-bench redistribute`: PyTorch DTensor on Gloo, from rows to columns.

Start it with mpirun on one machine. It prints the median of the slowest rank's microseconds.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Shard
from torch_ranks import join_ranks, leave_ranks

WARM_UP = 3
TIMED = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("side", type=int, help="of the square f32 matrix")
    parser.add_argument("rendezvous", type=Path, help="a new file")
    args = parser.parse_args()
    mesh = join_ranks(args.rendezvous)
    rank, size = dist.get_rank(), dist.get_world_size()

    whole = torch.rand(args.side, args.side, generator=torch.Generator().manual_seed(1))
    rows = DTensor.from_local(whole.chunk(size)[rank].clone(), mesh, [Shard(0)])
    seconds = []
    for _ in range(WARM_UP + TIMED):
        dist.barrier()
        start = time.perf_counter()
        columns = rows.redistribute(mesh, [Shard(1)], async_op=False).to_local()
        elapsed = torch.tensor(time.perf_counter() - start)
        if not torch.equal(columns, whole.chunk(size, dim=1)[rank]):
            sys.exit(f"error: rank {rank} has wrong columns")
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        seconds.append(elapsed.item())
    if rank == 0:
        print(1e6 * statistics.median(seconds[WARM_UP:]))
    leave_ranks()


if __name__ == "__main__":
    main()
