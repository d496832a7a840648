#!/usr/bin/env python3
"""Time meshard's GPU kernels beside a device-to-device copy and PyTorch's kernels for the same job.

It needs one GPU. meshard-gpu-microbench checks and times meshard's side.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from statistics import median

import torch

COUNT = 2**27
PEERS = 8
LAUNCHES = 10

Job = Callable[[], object]


def values(count: int = COUNT, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.rand(count, device="cuda", dtype=dtype)


def cast(source: torch.dtype, target: torch.dtype) -> Job:
    return partial(values(dtype=target).copy_, values(dtype=source))


def reduce(dtype: torch.dtype, terms: int) -> Job:
    """PyTorch has no one kernel for several terms."""
    inputs, output = values(dtype=dtype).view(terms, -1), values(COUNT // terms)
    if terms == 1:
        return partial(output.add_, inputs[0])
    return lambda: output.add_(inputs.sum(0, dtype=torch.float32), alpha=1 / terms)


def box_copy(width: int, target: torch.dtype = torch.float32) -> Job:
    rows = COUNT // (PEERS * width)
    source = values(rows * PEERS * width).view(rows, PEERS, width).transpose(0, 1)
    return partial(torch.empty(source.shape, device="cuda", dtype=target).copy_, source)


def inspect() -> Job:
    """GradScaler's check, with a scale of 1."""
    return partial(
        torch._amp_foreach_non_finite_check_and_unscale_,
        [values()],
        torch.zeros(1, device="cuda"),
        torch.ones(1, device="cuda"),
    )


def adamw(parameters: int) -> Job:
    """With the zeroing of the gradients, which meshard's kernel does too."""
    weights = [values(COUNT // parameters) for _ in range(parameters)]
    for weight in weights:
        weight.grad = torch.rand_like(weight)
    optimizer = torch.optim.AdamW(weights, fused=True)

    def step() -> None:
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)

    return step


# By the names of meshard-gpu-microbench. Each makes its tensors only when it is called.
JOBS: dict[str, Callable[[], Job]] = {
    "cast/f32_to_f32": partial(cast, torch.float32, torch.float32),
    "cast/f32_to_bf16": partial(cast, torch.float32, torch.bfloat16),
    "cast/f32_to_f16": partial(cast, torch.float32, torch.float16),
    "cast/bf16_to_f32": partial(cast, torch.bfloat16, torch.float32),
    "reduce/one_f32": partial(reduce, torch.float32, 1),
    "reduce/two_bf16": partial(reduce, torch.bfloat16, 2),
    "reduce/eight_bf16": partial(reduce, torch.bfloat16, 8),
    "box_copy/rows_of_1024": partial(box_copy, 1024),
    "box_copy/rows_of_1024_to_bf16": partial(box_copy, 1024, torch.bfloat16),
    "box_copy/rows_of_1001": partial(box_copy, 1001),
    "box_copy/rows_of_16": partial(box_copy, 16),
    "box_copy/rows_of_3": partial(box_copy, 3),
    "inspect": inspect,
    "sum_squares": lambda: partial(torch.linalg.vector_norm, values()),
    "clip": lambda: partial(values().mul_, 0.999),
    "adamw/one_parameter": partial(adamw, 1),
    "adamw/32_parameters": partial(adamw, 32),
}


def microseconds_for(job: Job) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    times = []
    for _ in range(11):
        start.record()
        for _ in range(LAUNCHES):
            job()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / LAUNCHES)
    return float(median(times))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the path of meshard-gpu-microbench")
    command = [
        parser.parse_args().program,
        f"--benchmark_filter=/{COUNT}/",
        "--benchmark_format=json",
    ]
    run = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"error: this failed: {command}")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    print("| Kernel | µs | GB/s | Of a copy's | PyTorch's time over it |")
    print("|---|---|---|---|---|")
    for row in json.loads(run.stdout)["benchmarks"]:
        name = row["name"].removeprefix("time_").partition(f"/{COUNT}/")[0]
        ratio = microseconds_for(JOBS[name]()) / row["real_time"]
        print(
            f"| {name} | {row['real_time']:.0f} | {row['GB/s']:.0f} "
            f"| {row['of copy']:.0%} | {ratio:.2f} |"
        )


if __name__ == "__main__":
    main()
