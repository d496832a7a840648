#!/usr/bin/env python3
"""Measure what MESHARD_TRACE adds to a step of the built-in trainer, in two ways."""

import argparse
import json
import re
import tempfile
from pathlib import Path
from statistics import median, quantiles

from peers import ROOT, mpirun

STEPS = 40
TOKENS_A_STEP = 8 * 64


def step_seconds(programs: Path, settings: dict[str, str]) -> float:
    """Of a run's fastest step, which the machine has disturbed least."""
    printed = mpirun(2, [str(programs / "meshard-gpt2"), "--steps", str(STEPS)], settings)
    return TOKENS_A_STEP / max(float(rate) for rate in re.findall(r"tokens/s (\S+)", printed))


def call_seconds(programs: Path, settings: dict[str, str], report: Path) -> float:
    """Of a short call on one rank, in which no peer hides the cost."""
    flags = ["all_reduce", "-b", "8", "-e", "8", "-n", "5000", "--json", str(report)]
    mpirun(1, [str(programs / "meshard-bench"), *flags], settings)
    return float(json.loads(report.read_text())["results"][0]["time_us"]) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--programs", type=Path, default=ROOT / "build" / "bin")
    parser.add_argument("--rounds", type=int, default=20, help="pairs of runs")
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("--rounds must be at least 2")

    steps, percents, event_costs = [], [], []
    with tempfile.TemporaryDirectory() as scratch:
        trace, report = Path(scratch) / "trace.json", Path(scratch) / "report.json"
        traced = {"MESHARD_TRACE": str(trace)}
        for _ in range(args.rounds):
            plain_call = call_seconds(args.programs, {}, report)
            event_costs.append(call_seconds(args.programs, traced, report) - plain_call)
            steps.append(step_seconds(args.programs, {}))
            percents.append(100 * (step_seconds(args.programs, traced) / steps[-1] - 1))
        events = sum(event["pid"] == 1 for event in json.loads(trace.read_text())["traceEvents"])

    step, event_cost = median(steps), median(event_costs)
    low, middle, high = quantiles(percents)
    print(f"whole steps: {middle:+.1f}%, with quartiles of {low:+.1f}% and {high:+.1f}%")
    share = events / STEPS * event_cost / step
    print(f"{events / STEPS:.0f} events of {event_cost * 1e9:.0f} ns", end=" ")
    print(f"in {step * 1e3:.1f} ms: {share:.2%}")


if __name__ == "__main__":
    main()
