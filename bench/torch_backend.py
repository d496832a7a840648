#!/usr/bin/env python3
"""Time torch.distributed's collectives on meshard and on Gloo, in one job. Start it with mpirun.

If DeepSpeed is installed, its shared-memory all-reduce runs too. It is called directly, without
torch.distributed, so meshard's own call is timed beside it. A size is that of the larger tensor.
"""

import argparse
import importlib.util
import os
import statistics
import sys
from collections.abc import Callable

import meshard.torch
import torch
import torch.distributed as dist
from python_race import Call, describe_bytes, race


def load_deepspeed() -> Callable[[torch.Tensor], object] | None:
    if importlib.util.find_spec("deepspeed") is None:
        return None
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_SIZE=str(dist.get_world_size()))
    from deepspeed.ops.op_builder.cpu import ShareMemCommBuilder

    ShareMemCommBuilder().load(verbose=False).initialize(dist.get_world_size(), dist.get_rank())
    reduce: Callable[[torch.Tensor], object] = torch.ops.deepspeed.inference_all_reduce_
    return reduce


def measure(
    operation: str,
    count: int,
    gloo: dist.ProcessGroup,
    deepspeed: Callable[[torch.Tensor], object] | None,
) -> dict[str, float]:
    rank, size = dist.get_rank(), dist.get_world_size()
    whole, part = torch.empty(count), torch.empty(count // size)
    values = torch.arange(count) % 251.0
    total = values * (size * (size + 1) // 2)
    function, tensors, expected = {
        "all_reduce": (dist.all_reduce, [whole], total),
        "all_gather": (
            dist.all_gather_into_tensor,
            [whole, part],
            torch.outer(torch.arange(size) + 1, values[: len(part)]).flatten(),
        ),
        "reduce_scatter": (dist.reduce_scatter_tensor, [part, whole], total.chunk(size)[rank]),
    }[operation]
    calls: dict[str, Call] = {
        "meshard": lambda: function(*tensors),
        "Gloo": lambda: function(*tensors, group=gloo),
    }
    world = meshard.torch.context().world
    if operation == "all_reduce" and deepspeed:
        calls |= {"direct": lambda: world.all_reduce(whole), "DeepSpeed": lambda: deepspeed(whole)}
    for name, call in calls.items():
        for tensor in (whole, part):
            tensor.copy_(values[: len(tensor)] * (rank + 1))
        call()
        if not torch.equal(tensors[0], expected):
            sys.exit(f"error: {name}'s {operation} of {count} elements is wrong")
    return race(world, calls, lambda: tensors[-1].fill_(1), 4 * count)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("meshard")
    gloo, deepspeed = dist.new_group(backend="gloo"), load_deepspeed()
    world = meshard.torch.context().world
    say = print if world.rank == 0 else lambda *_: None
    for operation in ("all_reduce", "all_gather", "reduce_scatter"):
        ratios = []
        for shift in range(12, 28):
            count = (1 << shift) // 4 // world.size * world.size
            times = measure(operation, count, gloo, deepspeed)
            ratios.append(times["Gloo"] / times["meshard"])
            shown = "  ".join(f"{name} {value:9.1f}" for name, value in times.items())
            say(f"{operation} {describe_bytes(1 << shift):>8}  µs: {shown}  {ratios[-1]:5.1f}x")
        mean = statistics.geometric_mean(ratios)
        say(f"{operation}: Gloo over meshard, geometric mean {mean:.1f}, least {min(ratios):.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
