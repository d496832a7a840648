"""Starts MPI in processes that mpirun did not start, such as those of torchrun.

An MPI library learns its rank, and finds the others, from a process manager. So rank 0 runs the
library's own mpiexec, with a small helper as each rank. The helper hands its environment to the
Python process of that rank, which then calls MPI_Init in the helper's place. In place of ssh,
mpiexec's commands for other hosts travel through PyTorch's store.
"""

import atexit
import contextlib
import itertools
import json
import multiprocessing.util
import os
import re
import secrets
import select
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import torch.distributed as dist

from meshard import _core, _launcher, _process
from meshard._launcher import Place
from meshard.errors import Error
from meshard.torch import mpiexec_helper

_HELPER = [sys.executable, "-I", "-S", mpiexec_helper.__file__]
_LONGEST_MESSAGE = 1 << 17

# An outer launcher or a batch system must not be taken for this job's.
_FOREIGN_VARIABLE = re.compile(
    r"PMI_|PMIX_(?!MCA_|INSTALL_PREFIX)|SLURM_|PBS_|LSB_|PE_HOSTFILE|MPI_LOCAL|PRTE_LAUNCHED"
    r"|OMPI_(?!MCA_|ALLOW_)|OMPI_MCA_(ess|orte_(?!tmpdir_base)|pmix|plm|initial_wdir|num_procs)"
)


def start_mpi_with_mpiexec(store: dist.Store, place: Place) -> None:
    """Collective."""
    with _environment_restored(), contextlib.ExitStack() as agents:
        for name in list(filter(_FOREIGN_VARIABLE.match, os.environ)):
            del os.environ[name]
        if place.size > 1:
            # torchrun keeps its store when it restarts the workers.
            attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
            own_keys = dist.PrefixStore(f"meshard/mpiexec/{attempt}", store)
            _Start(own_keys, place, agents).take_rank()
        _core.start_mpi()


@contextlib.contextmanager
def _environment_restored() -> Iterator[None]:
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _is_open_mpi() -> bool:
    return _launcher.mpi_name().startswith("Open MPI")


def _find_mpiexec() -> str:
    beside_library = Path(_core.mpi_library_path()).resolve().parents[1] / "bin" / "mpiexec"
    chosen = os.environ.get("MESHARD_MPIEXEC")
    for candidate in [chosen] if chosen else [str(beside_library), _core.built_mpiexec, "mpiexec"]:
        if found := shutil.which(candidate):
            return found
    raise Error(
        f"meshard needs the mpiexec of {_launcher.mpi_name()} to start MPI without mpirun, and did "
        f"not find {chosen or 'it'}; set MESHARD_MPIEXEC to its path",
        "mpi",
    )


class _Start:
    """One rank's part in the start."""

    def __init__(self, store: dist.Store, place: Place, agents: contextlib.ExitStack) -> None:
        """`agents` takes the connections that keep the stand-ins for ssh running."""
        self._agents = agents
        self._store = store
        self._place = place
        self._deadline = time.monotonic() + store.timeout.total_seconds()
        self._launched: subprocess.Popen[bytes] | None = None
        self._scratch = tempfile.TemporaryDirectory(prefix="meshard-")
        self._output = Path(self._scratch.name, "output")

    def take_rank(self) -> None:
        """Put the variables into the environment with which MPI_Init joins the job."""
        rank = self._place.rank
        if rank == 0:
            self._store.set("job", secrets.token_hex(16))
        job = self._store.get("job").decode()
        try:
            with _listen(job, str(rank)) as listener:
                # Abstract sockets reach only as far as a network namespace.
                host = f"{socket.gethostname()} {Path('/proc/self/ns/net').readlink()}"
                self._store.set(f"host/{rank}", host)
                if rank == 0:
                    self._run_mpiexec(job)
                elif self._store.get(f"host/{rank - 1}").decode() != host:
                    while not self._store.check([f"command/{rank}"]):
                        self._check_health()
                        time.sleep(0.02)
                    self._launch(["sh", "-c", self._store.get(f"command/{rank}").decode()])
                helper, variables, descriptors = self._accept(listener)
        except BaseException as error:
            self._store.compare_set("error", "", _process.describe(error))
            if self._launched:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self._launched.pid, signal.SIGTERM)
            raise
        finally:
            self._scratch.cleanup()
        os.environ.update(variables)
        if descriptors:
            os.set_inheritable(descriptors[0], False)
            os.environ["PMI_FD"] = str(descriptors[0])
        _follow_helper(helper, rank, self._launched.stdin if self._launched else None)

    def _run_mpiexec(self, job: str) -> None:
        size = self._place.size
        hosts = self._store.multi_get([f"host/{rank}" for rank in range(size)])
        counts = [len(list(ranks)) for _, ranks in itertools.groupby(hosts)]
        if len(counts) != len(set(hosts)):
            raise Error("meshard needs the ranks of each host to be consecutive, as torchrun's are")
        # The names are never resolved. Each holds its host's first rank.
        names = [f"meshard-{first}.invalid" for first in itertools.accumulate(counts[:-1])]
        own_name = socket.gethostname() if names else "localhost"
        if names and not _is_open_mpi():
            # MPICH's daemons call back by this name, and the host's own may resolve only here.
            own_name = os.environ.get("MASTER_ADDR", own_name)
        slots = ",".join(f"{name}:{n}" for name, n in zip([own_name, *names], counts, strict=True))

        with _listen(job, "agent") as listener:
            agent = Path(self._scratch.name, "agent")
            agent.write_text(f'#!/bin/sh\nexec {shlex.join([*_HELPER, "agent", job])} "$@"\n')
            agent.chmod(0o700)
            if _is_open_mpi():
                options = ["--allow-run-as-root", "--oversubscribe", "--host", slots]
                options += ["--map-by", "slot", "--bind-to", "none"]
                variables = {
                    "OMPI_MCA_plm_rsh_agent": str(agent),
                    "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
                    "OMPI_MCA_orte_allowed_exit_without_sync": "1",
                    "PRTE_MCA_plm_ssh_agent": str(agent),
                    "PRTE_MCA_plm_ssh_no_tree_spawn": "1",
                }
            else:
                options = ["-launcher", "ssh", "-launcher-exec", str(agent), "-hosts", slots]
                options += ["-localhost", own_name]
                variables = {}
            command = [_find_mpiexec(), *options, "-wdir", "/", "-n", str(size), *_HELPER]
            self._launch([*_HELPER, "run", job, *command, "rank", job], variables)
            for _ in names:
                connection, (name, daemon), _ = self._accept(listener)
                self._agents.enter_context(connection)
                self._store.set(f"command/{name.split('.')[0].removeprefix('meshard-')}", daemon)

    def _launch(self, command: list[str], variables: dict[str, str] | None = None) -> None:
        # In a session of its own it gets no Ctrl-C, and ends when the helpers have.
        with self._output.open("wb") as output:
            self._launched = subprocess.Popen(
                command,
                env=os.environ | (variables or {}),
                stdin=subprocess.PIPE if variables is not None else subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        threading.Thread(target=self._launched.wait, name="meshard-mpiexec", daemon=True).start()

    def _accept(self, listener: socket.socket) -> tuple[socket.socket, Any, list[int]]:
        while True:
            while not select.select([listener], [], [], 0.25)[0]:
                self._check_health()
            connection, _ = listener.accept()
            credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            # Any user of the machine can connect to an abstract socket.
            if struct.unpack("3I", credentials)[1] == os.getuid():
                message, descriptors, _, _ = socket.recv_fds(connection, _LONGEST_MESSAGE, 1)
                return connection, json.loads(message), descriptors
            connection.close()

    def _check_health(self) -> None:
        if self._launched and self._launched.returncode:
            said = " ".join(self._output.read_text(errors="replace").split())
            raise Error(f"starting MPI: mpiexec has failed: {said}", "mpi")
        if self._store.check(["error"]):
            raise Error(f"another rank failed: {self._store.get('error').decode()}", "peer_failed")
        if time.monotonic() > self._deadline:
            raise Error(f"starting MPI: mpiexec did not reach rank {self._place.rank}", "timeout")


def _listen(job: str, purpose: str) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(mpiexec_helper.address(job, purpose))
    listener.listen()
    return listener


def _follow_helper(helper: socket.socket, rank: int, supervisor: IO[bytes] | None) -> None:
    """mpiexec ends all helpers when one rank dies. End this process with its helper."""
    process = os.getpid()

    def watch() -> None:
        with contextlib.suppress(OSError):
            helper.recv(1)
        # The rank that failed, or torchrun, may have a better message.
        time.sleep(5)
        os.write(2, f"error: rank {rank}: another rank has died, so MPI ended the job\n".encode())
        os._exit(1)

    def say_goodbye() -> None:
        atexit.unregister(say_goodbye)
        finalizer.cancel()
        if os.getpid() == process and not _process.has_uncaught_exception:
            with contextlib.suppress(OSError):
                helper.send(mpiexec_helper.GOODBYE)
                # The helper must outlive Python's objects, until MPI_Finalize has returned.
                os.dup(helper.fileno())
                if supervisor:
                    os.write(supervisor.fileno(), mpiexec_helper.GOODBYE)

    threading.Thread(target=watch, name="meshard-helper", daemon=True).start()
    atexit.register(say_goodbye)
    # A forked child of multiprocessing runs these, but no exit handlers.
    finalizer = multiprocessing.util.Finalize(None, say_goodbye, exitpriority=0)
    # Otherwise a DataLoader's worker would keep the helper alive after this process has died.
    os.register_at_fork(after_in_child=helper.close)
    if supervisor:
        os.register_at_fork(after_in_child=supervisor.close)
