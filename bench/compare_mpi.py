#!/usr/bin/env python3
"""Run meshard-bench beside Open MPI, and print the tables of docs/performance.md.

Each figure is MPI's time over meshard's, so above 1 meshard is ahead. The parts:
  table    the jobs of FSDP, against MPI at its best and at its defaults
  sweep    every operation from 8 bytes up
  crowded  three ranks on each core
  link     two hosts of two ranks, on a 1 Gbit/s link; needs root, for ci/hosts
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median

ROOT = Path(__file__).resolve().parent.parent
KIB, MIB = 2**10, 2**20
LINK_BYTES_PER_SECOND = 1e9 / 8

ANY_USER = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
# Or glibc maps and unmaps MPI's scratch memory in each call.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
TUNED = KEEP_HEAP | {
    "OMPI_MCA_coll_tuned_use_dynamic_rules": "1",
    "OMPI_MCA_coll_tuned_reduce_scatter_block_algorithm": "2",
    "OMPI_MCA_coll_tuned_allreduce_algorithm": "4",
}

FSDP_JOBS = {
    "reduce_scatter, f32": "reduce_scatter",
    "all_reduce, f32": "all_reduce",
    "all_gather, f32": "all_gather",
    "reduce_scatter, bf16 to f32, avg": "reduce_scatter -d bf16 --out-dtype f32 -o avg",
    "all_gather, f32 to bf16": "all_gather --out-dtype bf16",
}
OPERATIONS = [
    *("all_reduce", "reduce", "reduce_scatter", "reduce_scatter_v", "all_gather", "all_gather_v"),
    *("gather", "broadcast", "scatter", "all_to_all", "all_to_all_v", "send", "exchange"),
]


@dataclass(frozen=True)
class Timing:
    microseconds: float
    speedup: float


@dataclass(frozen=True)
class Bench:
    program: Path
    rounds: int

    def once(self, launch: list[str], job: str, settings: dict[str, str]) -> dict[int, Timing]:
        with tempfile.TemporaryDirectory() as scratch:
            report = Path(scratch) / "report.json"
            command = [*launch, str(self.program), *job.split(), "--compare", "mpi"]
            command += ["--json", str(report)]
            env = os.environ | ANY_USER | settings
            # The benchmark itself fails on a wrong result.
            if subprocess.run(command, env=env, stdout=subprocess.DEVNULL).returncode != 0:
                sys.exit(f"error: this failed: {command}")
            return {
                row["bytes"]: Timing(row["time_us"], row["mpi_time_us"] / row["time_us"])
                for row in json.loads(report.read_text())["results"]
            }

    def run(self, launch: list[str], job: str, settings: dict[str, str]) -> dict[int, Timing]:
        """By size, the medians over the rounds."""
        rounds = [self.once(launch, job, settings) for _ in range(self.rounds)]
        return {
            size: Timing(
                median(each[size].microseconds for each in rounds),
                median(each[size].speedup for each in rounds),
            )
            for size in rounds[0]
        }

    def on_two_ranks(self, job: str, first: int, settings: dict[str, str]) -> dict[int, float]:
        launch = ["mpirun", "-np", "2"]
        timings = self.run(launch, f"{job} -b {first} -e 256K -f 8 -n 500 -w 50", settings)
        timings |= self.run(launch, f"{job} -b 2M -e 128M -f 8 -n 9 -w 6", settings)
        return {size: timing.speedup for size, timing in timings.items()}

    def against_the_best(self, job: str, first: int) -> dict[int, float]:
        """At each size, against the faster of MPI's own choice of algorithm and the tuned one."""
        speedups = self.on_two_ranks(job, first, KEEP_HEAP)
        if job.split()[0] not in ("all_reduce", "reduce_scatter"):
            return speedups
        tuned = self.on_two_ranks(job, first, TUNED)
        return {size: min(speedups[size], tuned[size]) for size in speedups}


def size_name(size: int) -> str:
    if size >= MIB:
        return f"{size // MIB} MiB"
    return f"{size // KIB} KiB" if size >= KIB else f"{size} B"


def print_row(*cells: str | float) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_heading(*cells: str) -> None:
    print()
    print_row(*cells)
    print("|---" * len(cells) + "|")


def table(bench: Bench) -> None:
    print_heading("Job", "Any buffer", "Library buffers", "Any, defaults", "Library, defaults")
    for name, job in FSDP_JOBS.items():
        kinds = [f"{job} --buffers {kind}" for kind in ("user", "library")]
        columns = [bench.against_the_best(kind, 4 * KIB) for kind in kinds]
        columns += [bench.on_two_ranks(kind, 4 * KIB, {}) for kind in kinds]
        print_row(name, *(geometric_mean(column.values()) for column in columns))


def sweep(bench: Bench) -> None:
    print_heading("Operation", *(size_name(8 << shift) for shift in range(0, 25, 3)))
    for operation in OPERATIONS:
        print_row(operation, *bench.against_the_best(operation, 8).values())
    barrier = bench.run(["mpirun", "-np", "2"], "barrier -n 500 -w 50", {})
    print_row("barrier", barrier[0].speedup)


def crowded(bench: Bench) -> None:
    launch = ["mpirun", "--oversubscribe", "-np", str(3 * len(os.sched_getaffinity(0)))]
    settings = KEEP_HEAP | {"OMPI_MCA_mpi_yield_when_idle": "1"}
    print_heading("Operation", "Geometric mean", "Least", "At")
    for operation in [*OPERATIONS, "barrier"]:
        timings = bench.run(launch, f"{operation} -b 64 -e 16M -f 8 -n 30", settings)
        speedups = {size: timing.speedup for size, timing in timings.items()}
        worst = min(speedups, key=lambda size: speedups[size])
        print_row(operation, geometric_mean(speedups.values()), speedups[worst], f"{worst} B")


def link(bench: Bench) -> None:
    launch = [str(ROOT / "ci" / "hosts"), "--rate", "1gbit", "2,2"]
    # The share of the buffer that must leave the busier host.
    crossing = {"all_reduce": 1, "reduce": 1, "reduce_scatter": 0.5, "all_gather": 0.5}
    crossing |= {"gather": 0.5, "broadcast": 1, "scatter": 0.5, "all_to_all": 1}
    print_heading("Operation", "Time, ms", "Of the link's rate", "Against MPI")
    for operation, share in crossing.items():
        timing = bench.run(launch, f"{operation} -b 16M -e 16M -n 7 -w 2", KEEP_HEAP)[16 * MIB]
        least_microseconds = share * 16 * MIB / LINK_BYTES_PER_SECOND * 1e6
        rate = f"{least_microseconds / timing.microseconds:.0%}"
        print_row(operation, f"{timing.microseconds / 1e3:.1f}", rate, timing.speedup)


def main() -> None:
    parts: dict[str, Callable[[Bench], None]] = {
        part.__name__: part for part in (table, sweep, crowded, link)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=parts)
    parser.add_argument("--bench", type=Path, default=ROOT / "build" / "bin" / "meshard-bench")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each job, for the median")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not args.bench.is_file():
        parser.error(f"{args.bench} is not there; build it, or name it with --bench")
    for name in args.parts:
        parts[name](Bench(args.bench.resolve(), args.rounds))


if __name__ == "__main__":
    main()
