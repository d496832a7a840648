"""The program that mpiexec runs for meshard.torch.mpiexec. It imports nothing of meshard.

mpiexec_helper.py run JOB COMMAND...     around mpiexec itself
mpiexec_helper.py rank JOB               as each rank
mpiexec_helper.py agent JOB HOST WORD... in place of ssh
"""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

GOODBYE = b"."


def address(job: str, purpose: str) -> str:
    """In Linux's abstract namespace, so that no file is left behind."""
    return f"\0meshard-{job}-{purpose}"


def _send(job: str, purpose: str, message: object, descriptors: list[int]) -> socket.socket:
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(address(job, purpose))
    socket.send_fds(connection, [json.dumps(message).encode()], descriptors)
    return connection


def _stand_in_for_rank(job: str) -> int:
    """Hand this rank's identity to the Python process that takes it, and live as long as that."""
    rank = os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["PMI_RANK"]
    prefixes = ("OMPI_", "OPAL_", "PMIX_", "PRTE_", "PMI_", "MPI_", "MPIR_", "HYDRA_", "I_MPI_")
    variables = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    descriptors = [int(os.environ["PMI_FD"])] if "PMI_FD" in os.environ else []
    connection = _send(job, rank, variables, descriptors)
    has_said_goodbye = connection.recv(1) == GOODBYE
    connection.recv(1)
    if not has_said_goodbye:
        # MPICH ends the ranks of other hosts only when one has died of a signal.
        signal.raise_signal(signal.SIGKILL)
    return 0


def _forward_command(job: str, words: list[str]) -> int:
    """Hand the command that starts a host's daemon to rank 0."""
    # The options are meant for ssh.
    host, *command = words[next(at for at, word in enumerate(words) if word[0] != "-") :]
    # MPICH takes a host for lost if ssh ends before that host's daemon has called back.
    _send(job, "agent", [host, " ".join(command)], []).recv(1)
    return 0


def _supervise(command: list[str]) -> int:
    """Run mpiexec, and end it if rank 0 dies: it would wait for a lost host for ever."""
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)

    def watch() -> None:
        if os.read(0, 1) != GOODBYE:
            for end in (child.terminate, child.kill):
                time.sleep(10)
                end()

    threading.Thread(target=watch, daemon=True).start()
    return child.wait()


if __name__ == "__main__":
    _, _mode, _job, *_words = sys.argv
    if _mode == "run":
        sys.exit(_supervise(_words))
    sys.exit(_stand_in_for_rank(_job) if _mode == "rank" else _forward_command(_job, _words))
