#!/usr/bin/env python3
"""The peer of `meshard-bench step`: GPT-2's parameters in PyTorch FSDP2 on Gloo, with no compute.

Start it with mpirun on one machine. It prints the median of the slowest rank's milliseconds.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist
from torch.autograd.function import FunctionCtx
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch_ranks import join_ranks, leave_ranks

WARM_UP = 2
TIMED = 5

WIDTH = 768
NORM = [(WIDTH,), (WIDTH,)]
LINEARS = [(WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)]
BLOCK = [*NORM, *NORM, *LINEARS, *((columns,) for _, columns in LINEARS)]
OUTSIDE_BLOCKS = [(50257, WIDTH), (1024, WIDTH), *NORM]
BLOCKS = 12


class WriteGradients(torch.autograd.Function):
    """Hands its input on, and in backward writes this rank's number into every gradient."""

    @staticmethod
    def forward(ctx: FunctionCtx, carried: torch.Tensor, *params: torch.Tensor) -> torch.Tensor:
        ctx.params = params
        return carried.clone()

    @staticmethod
    def backward(ctx: FunctionCtx, *carried: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return *carried, *(torch.full_like(param, dist.get_rank()) for param in ctx.params)


class Unit(torch.nn.Module):
    def __init__(self, shapes: Sequence[tuple[int, ...]], inner: list["Unit"]) -> None:
        super().__init__()
        self.own = torch.nn.ParameterList(torch.ones(shape) for shape in shapes)
        self.inner = torch.nn.Sequential(*inner)

    def forward(self, carried: torch.Tensor) -> torch.Tensor:
        return self.inner(WriteGradients.apply(carried, *self.own))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rendezvous", type=Path, help="a new file")
    mesh = join_ranks(parser.parse_args().rendezvous)

    blocks = [Unit(BLOCK, []) for _ in range(BLOCKS)]
    model = Unit(OUTSIDE_BLOCKS, blocks)
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    # The root stays gathered from forward to backward, as meshard's tied table does.
    for unit in [*blocks, model]:
        fully_shard(unit, mesh=mesh, mp_policy=policy, reshard_after_forward=unit is not model)

    mean = (dist.get_world_size() - 1) / 2
    seconds = []
    for _ in range(WARM_UP + TIMED):
        model.zero_grad()
        dist.barrier()
        start = time.perf_counter()
        torch.autograd.backward(model(torch.zeros((), requires_grad=True)))
        elapsed = torch.tensor(time.perf_counter() - start)
        for param in model.parameters():
            if (cast(DTensor, param.grad).to_local() - mean).abs().gt(1e-4).any():
                sys.exit(f"error: rank {dist.get_rank()} has wrong gradients")
        dist.all_reduce(elapsed, dist.ReduceOp.MAX)
        seconds.append(elapsed.item())
    if dist.get_rank() == 0:
        print(1e3 * statistics.median(seconds[WARM_UP:]))
    leave_ranks()


if __name__ == "__main__":
    main()
