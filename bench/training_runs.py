"""Times trainers from outside, measures their memory, and checks their losses."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from itertools import pairwise

import psutil
from peers import ENVIRONMENT

WARM_UP_STEPS = 2
CHECKED_STEPS = 5
LOSS_TOLERANCE = 1e-3
SAMPLE_SECONDS = 0.02


@dataclass
class Run:
    losses: list[float] = field(default_factory=list)
    step_ends: list[float] = field(default_factory=list)
    peak_bytes: int = 0

    def step_seconds(self) -> list[float]:
        return [end - start for start, end in pairwise(self.step_ends[WARM_UP_STEPS - 1 :])]


@dataclass
class Contender:
    name: str
    command: list[str]
    environment: dict[str, str] = field(default_factory=dict)
    is_peer: bool = True
    step_seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    loss_error: float = 0.0

    @property
    def step(self) -> float:
        return statistics.median(self.step_seconds)


def sample_memory(launcher: psutil.Process, run: Run, done: threading.Event) -> None:
    """Keep the highest sum of PSS over the ranks, which are the launcher's children."""
    while not done.wait(SAMPLE_SECONDS):
        with contextlib.suppress(psutil.Error):
            total = sum(rank.memory_full_info().pss for rank in launcher.children())
            run.peak_bytes = max(run.peak_bytes, total)


def train(command: list[str], environment: dict[str, str], *, watch_memory: bool = False) -> Run:
    """Run a trainer, and time its steps from outside, by their lines."""
    run = Run()
    done = threading.Event()
    env = os.environ | ENVIRONMENT | environment
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) as job:
        if watch_memory:
            arguments = (psutil.Process(job.pid), run, done)
            threading.Thread(target=sample_memory, args=arguments, daemon=True).start()
        for line in job.stdout or []:
            if line.startswith("step "):
                run.step_ends.append(time.perf_counter())
                run.losses.append(float(line.split()[3]))
    done.set()
    if job.returncode != 0:
        sys.exit(f"error: this failed with status {job.returncode}: {command}")
    return run


def measure(contender: Contender, launch: list[str], reference: Run, *, memory: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        rendezvous = ["--rendezvous", f"{scratch}/ranks"] if contender.is_peer else []
        command = [*launch, *contender.command, *rendezvous]
        run = train(command, contender.environment, watch_memory=memory)
    # Reading PSS walks the ranks' page tables and slows them, so such runs are not timed.
    if memory:
        contender.peak_bytes = run.peak_bytes
    else:
        contender.step_seconds += run.step_seconds()
    for loss, expected in zip(run.losses[:CHECKED_STEPS], reference.losses, strict=True):
        if not abs(loss - expected) <= LOSS_TOLERANCE:
            sys.exit(f"error: {contender.name} has the loss {loss}, but transformers {expected}")
        contender.loss_error = max(contender.loss_error, abs(loss - expected))


def report(ours: Contender, peers: list[Contender]) -> None:
    print(f"{'':34}{'step, s':>9}{'range':>15}{'peak PSS, GiB':>15}{'loss error':>12}")
    for each in [ours, *peers]:
        spread = f"{min(each.step_seconds):.2f} to {max(each.step_seconds):.2f}"
        gibibytes = each.peak_bytes / 2**30
        print(f"{each.name:34}{each.step:9.3f}{spread:>15}{gibibytes:15.2f}{each.loss_error:12.1e}")
    for peer in peers:
        speed, memory = peer.step / ours.step, ours.peak_bytes / peer.peak_bytes
        print(f"against {peer.name}: {speed:.2f}x as fast, in {memory:.2f}x the memory")
