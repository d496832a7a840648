#!/usr/bin/env python3
"""The peer of `meshard-bench checkpoint`: torch.distributed.checkpoint, on 1 GiB in 64 matrices.

Start it with mpirun on one machine. It prints the slowest rank's median milliseconds for a save.
"""

import argparse
import os
import shutil
import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
from torch_ranks import join_ranks, leave_ranks

ROUNDS = 3
TENSORS = 64
ROWS = 4096
COLUMNS = 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="an empty one")
    parser.add_argument("--threads", type=int, default=1, help="that write, in each rank")
    args = parser.parse_args()
    mesh = join_ranks(args.folder / "ranks")
    shards = [torch.rand(ROWS // dist.get_world_size(), COLUMNS) for _ in range(TENSORS)]
    state = {
        f"layers.{index}.weight": DTensor.from_local(shard.clone(), mesh, [Shard(0)])
        for index, shard in enumerate(shards)
    }

    path = args.folder / "checkpoint"
    seconds = []
    for _ in range(ROUNDS):
        dist.barrier()
        start = time.perf_counter()
        writer = dcp.FileSystemWriter(path, sync_files=True, thread_count=args.threads)
        dcp.save(state, storage_writer=writer)
        elapsed = torch.tensor(time.perf_counter() - start)

        for tensor in state.values():
            tensor.zero_()
        dcp.load(state, checkpoint_id=path)
        if not all(map(torch.equal, shards, (tensor.to_local() for tensor in state.values()))):
            sys.exit(f"error: rank {dist.get_rank()} has loaded wrong values")
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        seconds.append(elapsed.item())
        if dist.get_rank() == 0:
            shutil.rmtree(path)
            os.sync()
    if dist.get_rank() == 0:
        print(1e3 * statistics.median(seconds))
    leave_ranks()


if __name__ == "__main__":
    main()
