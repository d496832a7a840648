#!/usr/bin/env python3
"""Run meshard-bench beside four MPIs, and print the tables of docs/performance.md.

It builds meshard for each MPI first. A ratio is MPI's time over meshard's in the same
run, so above 1 meshard is ahead. Without a part named, all run:
  two      two ranks, against the best MPI at each size
  barrier  two ranks, against each MPI
  library  like "two", on meshard's own buffers
  casts    two ranks, for the calls of FSDP that cast
  crowded  32 and 64 ranks on one node
  fast     two pretended nodes, between which MPI uses shared memory
  tcp      two hosts without a rate limit; needs root, for ci/hosts
  link     two hosts of two ranks, on a 1 Gbit/s link; needs root too
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import mpis
from mpis import OPEN_MPI_4, OPEN_MPI_5, Mpi
from peers import ENVIRONMENT, KEEP_HEAP, ROOT

KIB, MIB = 2**10, 2**20
LINK_BYTES_PER_SECOND = 1e9 / 8

MAIN = ["all_reduce", "reduce_scatter", "all_gather", "all_to_all", "broadcast"]
EVEN = [*MAIN, "reduce", "gather", "scatter"]
UNEVEN = ["reduce_scatter_v", "all_gather_v", "all_to_all_v", "gather_v", "scatter_v"]
OPERATIONS = [*EVEN, *UNEVEN, "scan", "exclusive_scan", "send", "exchange"]

# The first thousand calls of a process are slower, on both sides.
SHORT = "-b 8 -e 4K -f 8 -n 500 -w 1500"
MEDIUM = "-b 32K -e 2M -f 8 -n 40 -w 10"
LONG = "-b 16M -e 128M -f 8 -n 3 -w 6"


@dataclass(frozen=True)
class Timing:
    """Medians over the rounds."""

    microseconds: float
    ratio: float
    extra_microseconds: float
    report: dict[str, Any]
    row: dict[str, Any]


BySize = dict[int, Timing]


@dataclass(frozen=True)
class Bench:
    mpis: list[Mpi]
    rounds: int
    operations: list[str]
    reports: Path | None

    def among(self, operations: list[str]) -> list[str]:
        return [each for each in operations if each in self.operations]

    def run(
        self, mpi: Mpi, launch: list[str], job: str, sizes: list[str], settings: dict[str, str]
    ) -> BySize:
        timings = {}
        for flags in sizes:
            command = [*launch, mpi.program, *job.split(), *flags.split()]
            reports = [run_once(command, mpi.always | settings) for _ in range(self.rounds)]
            for rows in zip(*(report["results"] for report in reports), strict=True):
                # The ratio says which of meshard's forms, in place or not, was compared.
                own = [row["mpi_time_us"] / row["speedup"] for row in rows]
                timings[rows[0]["bytes"]] = Timing(
                    median(own),
                    median(row["speedup"] for row in rows),
                    median(time - row["mpi_time_us"] for time, row in zip(own, rows, strict=True)),
                    reports[0],
                    sorted(rows, key=lambda row: row["speedup"])[len(rows) // 2],
                )
        return timings

    def at_its_best(self, mpi: Mpi, job: str, sizes: list[str]) -> BySize:
        tunings = mpi.tunings(job.split()[0])
        return best_of(self.run(mpi, mpi.launch(2), job, sizes, each) for each in tunings)


def run_once(command: list[str], settings: dict[str, str]) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.json"
        command = [*command, "--one-form", "--compare", "mpi", "--json", str(report)]
        env = os.environ | ENVIRONMENT | KEEP_HEAP | settings
        # The benchmark itself fails on a wrong result.
        if subprocess.run(command, env=env, stdout=subprocess.DEVNULL, check=False).returncode != 0:
            sys.exit(f"error: this failed: {command}")
        return dict(json.loads(report.read_text()))


def best_of(peers: Iterable[BySize]) -> BySize:
    """At each size, the run in which meshard leads least."""
    runs = list(peers)
    return {size: min((run[size] for run in runs), key=lambda it: it.ratio) for size in runs[0]}


def mean_from(first: int, timings: BySize) -> float:
    return geometric_mean(each.ratio for size, each in timings.items() if size >= first)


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


def ratios(timings: BySize) -> list[float]:
    return [each.ratio for each in timings.values()]


def powers_of_8(first: int, last: int) -> list[str]:
    return [size_name(8**power) for power in range(1, 10) if first <= 8**power <= last]


def write_report(bench: Bench, name: str, best: BySize) -> None:
    """For chart.py. Each size keeps meshard's time from the run of the MPI that was best there."""
    if bench.reports is None:
        return
    rows = [each.row for size, each in best.items() if size >= 4 * KIB]
    report = best[4 * KIB].report | {"results": rows, "peer": "the best MPI"}
    bench.reports.mkdir(parents=True, exist_ok=True)
    (bench.reports / f"{name}.json").write_text(json.dumps(report))


def two(bench: Bench) -> None:
    names = [mpi.name for mpi in bench.mpis]
    print_heading("Call", *powers_of_8(8, 128 * MIB), "Mean", *names)
    for operation in bench.among(OPERATIONS):
        peers = [bench.at_its_best(mpi, operation, [SHORT, MEDIUM, LONG]) for mpi in bench.mpis]
        best = best_of(peers)
        write_report(bench, operation, best)
        print_row(operation, *ratios(best), *(mean_from(4 * KIB, it) for it in [best, *peers]))


def barrier(bench: Bench) -> None:
    print_heading("Call", *(mpi.name for mpi in bench.mpis))
    peers = (bench.at_its_best(mpi, "barrier", [SHORT]) for mpi in bench.mpis)
    print_row("barrier", *(timings[0].ratio for timings in peers))


def from_4_kib(bench: Bench, peers: list[Mpi], job: str) -> BySize:
    sizes = [SHORT.replace("-b 8", "-b 4K"), MEDIUM, LONG]
    return best_of(bench.at_its_best(mpi, job, sizes) for mpi in peers)


def library(bench: Bench) -> None:
    print_heading("Call", *powers_of_8(4 * KIB, 128 * MIB), "Mean")
    for operation in bench.among(MAIN):
        best = from_4_kib(bench, bench.mpis, f"{operation} --buffers library")
        write_report(bench, f"{operation}-library", best)
        print_row(operation, *ratios(best), mean_from(0, best))


def casts(bench: Bench) -> None:
    jobs = {
        "all_gather, f32 to bf16": "all_gather --out-dtype bf16",
        "reduce_scatter, bf16 to f32, avg": "reduce_scatter -d bf16 --out-dtype f32 -o avg",
    }
    print_heading("Call", "Buffers", *powers_of_8(4 * KIB, 128 * MIB), "Mean")
    for name, job in jobs.items():
        for kind in ("user", "library") if job.split()[0] in bench.operations else ():
            best = from_4_kib(bench, [OPEN_MPI_4], f"{job} --buffers {kind}")
            print_row(name, kind, *ratios(best), mean_from(0, best))


def crowded(bench: Bench) -> None:
    sizes = ["-b 256 -e 64K -f 256 -n 20 -w 3", "-b 4M -e 4M -n 3 -w 1"]
    print_heading("Call", "Ranks", "256 B", "64 KiB", "4 MiB", "Mean")
    for operation in bench.among(EVEN):
        for ranks in (32, 64):
            timings = bench.run(OPEN_MPI_4, OPEN_MPI_4.launch(ranks), operation, sizes, {})
            print_row(operation, str(ranks), *ratios(timings), mean_from(0, timings))


def fast(bench: Bench) -> None:
    # UCX is several times slower in its first few hundred calls of a size.
    sizes = [SHORT, "-b 32K -e 256K -f 8 -n 100 -w 1000", "-b 2M -e 16M -f 8 -n 20 -w 5"]
    short = [f"{name}, µs more" for name in powers_of_8(8, 32 * KIB)]
    print_heading("Call", "MPI", *short, *powers_of_8(256 * KIB, 16 * MIB), "Mean")
    for operation in bench.among(EVEN):
        for mpi, tuning in ((OPEN_MPI_4, {}), (OPEN_MPI_5, mpis.UCX)):
            if mpi not in bench.mpis:
                continue
            settings = tuning | {"MESHARD_PRETEND_NODES": "0,1"}
            timings = bench.run(mpi, mpi.launch(2), operation, sizes, settings)
            cells = [
                it.ratio if size >= 256 * KIB else f"{it.extra_microseconds:+.1f}"
                for size, it in timings.items()
            ]
            print_row(operation, mpi.name, *cells, mean_from(256 * KIB, timings))


def tcp(bench: Bench) -> None:
    launch = [str(ROOT / "ci" / "hosts"), "1,1"]
    print_heading("Call", *powers_of_8(4 * KIB, 16 * MIB))
    for operation in bench.among(EVEN):
        timings = bench.run(OPEN_MPI_4, launch, operation, ["-b 4K -e 16M -f 8 -n 20"], {})
        print_row(operation, *ratios(timings))


def link(bench: Bench) -> None:
    launch = [str(ROOT / "ci" / "hosts"), "--rate", "1gbit", "2,2"]
    print_heading("Call", "Time, ms", "Of the link's rate", "Against MPI")
    for operation in bench.among(EVEN):
        timings = bench.run(OPEN_MPI_4, launch, operation, ["-b 16M -e 16M -n 7 -w 2"], {})
        timing = timings[16 * MIB]
        # The share of the buffer that must leave the busier host.
        share = 0.5 if "gather" in operation or "scatter" in operation else 1
        least_microseconds = share * 16 * MIB / LINK_BYTES_PER_SECOND * 1e6
        rate = f"{least_microseconds / timing.microseconds:.0%}"
        print_row(operation, f"{timing.microseconds / 1e3:.1f}", rate, timing.ratio)


def main() -> None:
    parts: dict[str, Callable[[Bench], None]] = {
        part.__name__: part for part in (two, barrier, library, casts, crowded, fast, tcp, link)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", metavar="PART")
    parser.add_argument("--mpi", action="append", choices=mpis.ALL, help="only these MPIs")
    parser.add_argument("--call", action="append", choices=OPERATIONS, help="only these calls")
    parser.add_argument("--rounds", type=int, default=5, help="runs of each job, for the median")
    parser.add_argument("--reports", type=Path, help="a folder for reports that chart.py draws")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    for name in args.parts:
        if name not in parts:
            parser.error(f"there is no part {name!r}; the parts are {', '.join(parts)}")
    chosen = [mpis.ALL[name] for name in args.mpi or mpis.ALL]
    # Most parts run on the system's Open MPI, whichever MPIs are named.
    for mpi in [OPEN_MPI_4, *(each for each in chosen if each is not OPEN_MPI_4)]:
        mpi.build()
    for name in args.parts or parts:
        parts[name](Bench(chosen, args.rounds, args.call or OPERATIONS, args.reports))


if __name__ == "__main__":
    main()
