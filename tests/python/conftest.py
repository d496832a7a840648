"""Fixtures for all of the Python tests.

The tests in numpy_ranks and torch_ranks run on every rank of a job, as in `mpirun -np 3 pytest -x
tests/python/numpy_ranks`. The tests in this folder start jobs of their own.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

import meshard
import pytest

collect_ignore = ["conformance", "numpy_ranks", "torch_ranks"]


@pytest.fixture
def data():
    return Path(__file__).parents[1] / "data"


@pytest.fixture
def folder(world):
    """A new folder, which is the same on all ranks."""
    name = bytearray(tempfile.mkdtemp().encode().ljust(512) if world.rank == 0 else 512)
    world.broadcast(name, root=0)
    path = Path(name.decode().rstrip())
    yield path
    world.barrier()
    if world.rank == 0:
        shutil.rmtree(path)


@pytest.fixture
def refused():
    """Expects a meshard.Error with that code, whose message matches."""

    def expect(pattern, code="invalid_argument"):
        return pytest.raises(meshard.Error, match=pattern, check=lambda error: error.code == code)

    return expect


class Job:
    """A script under mpirun or torchrun, with stdout and stderr together."""

    def __init__(self, script, launcher, ranks, variables, arguments):
        if launcher == "mpirun":
            command = [os.environ.get("MPIEXEC", "mpiexec"), "-n", str(ranks)]
            # ci/gpu needs a wrapper where ranks share a GPU.
            command += [*filter(None, [os.environ.get("TEST_RANK_WRAPPER")]), sys.executable]
        elif launcher == "torchrun":
            command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
            command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
            command += ["--local-addr=127.0.0.1"]
        elif launcher == "torchrun on hosts":
            # Each torchrun must end by itself, so the mpirun of ci/hosts does not see its status.
            line = f"""{sys.executable} -m torch.distributed.run --nnodes={ranks} \
                --node-rank=$OMPI_COMM_WORLD_RANK --master-addr=10.77.0.1 "$@"
                echo torchrun ended with $?"""
            hosts = Path(__file__).parents[2] / "ci" / "hosts"
            command = [hosts, ",".join("1" * ranks), "sh", "-c", line, "sh"]
        else:
            command = [sys.executable]
        self.process = subprocess.Popen(
            [*command, script, *map(str, arguments)],
            env=os.environ | {"PYTHONUNBUFFERED": "1"} | variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            bufsize=0,
        )
        self.is_mpirun = launcher == "mpirun"
        self.output = ""
        self.status = None

    def read_until(self, text, times=1):
        while self.output.count(text) < times:
            line = self.process.stdout.readline().decode()
            assert line, f"the job ended without printing {text!r}:\n{self.output}"
            self.output += line

    def finish(self):
        # Far below meshard's own timeout, so a rank that is left waiting fails the test.
        self.output += self.process.communicate(timeout=240)[0].decode()
        self.status = self.process.returncode
        return self

    def interrupt(self):
        """A Ctrl-C to the launcher, which must end the job and say why."""
        self.process.send_signal(signal.SIGINT)
        self.fail()
        # Open MPI 5's mpirun discards all that the ranks print from then on.
        is_silent = "Open MPI v5" in meshard._core.mpi_library_version() and self.is_mpirun
        assert is_silent or re.search("KeyboardInterrupt|got SIGTERM", self.output), self.output

    def succeed(self):
        assert self.finish().status == 0, self.output
        return self.output

    def fail(self):
        assert self.finish().status != 0, self.output
        return self.output


@pytest.fixture
def start(tmp_path):
    """Starts a job from a script's path, or from its text."""
    jobs = []

    def start_job(script, launcher="mpirun", ranks=2, arguments=(), **variables):
        if isinstance(script, str):
            text, script = textwrap.dedent(script).lstrip(), tmp_path / "job.py"
            script.write_text(text)
        jobs.append(Job(script, launcher, ranks, variables, arguments))
        return jobs[-1]

    yield start_job
    for job in jobs:
        if job.process.poll() is None:
            job.process.terminate()
            job.process.wait()
