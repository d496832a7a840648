"""How jobs with PyTorch start and end, under mpirun and under torchrun."""

import os
import re
import time
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
needs_backend = pytest.mark.skipif(torch.__version__ < "2.14", reason="the backend needs 2.14")
each_launcher = pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])

# Rank 1 runs the statement while rank 0 waits for it.
PROGRAM = """
import os, signal, sys, time
import torch, torch.distributed as dist
dist.init_process_group("meshard")
sys.stdout.write("ready %d as rank %s\\n" % (os.getpid(), os.environ["RANK"]))
if dist.get_rank() == 1:
    {statement}
dist.all_reduce(torch.ones(4))
"""


def is_running(process):
    try:
        return ") Z " not in Path(f"/proc/{process}/stat").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return False


def assert_ranks_end(output):
    ranks, deadline = re.findall(r"ready (\d+)", output), time.monotonic() + 60
    assert len(ranks) == 2, output
    while any(map(is_running, ranks)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, ranks))


@needs_backend
@each_launcher
@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("1 / 0", "ZeroDivisionError: division by zero"),
        ("sys.exit(3)", "exited with status 3|exitcode *: 3"),
        ("sys.exit(0)", r"job\.py:7: rank 1 .* will not come to this call"),
        ("os.kill(os.getpid(), signal.SIGKILL)", "signal 9|SIGKILL|Killed"),
    ],
)
def test_one_rank_ends_the_job(start, launcher, statement, message):
    output = start(PROGRAM.format(statement=statement), launcher).fail()
    assert re.search(message, output), output
    assert_ranks_end(output)


@needs_backend
@each_launcher
def test_ctrl_c_ends_the_job(start, launcher):
    job = start(PROGRAM.format(statement="time.sleep(600)"), launcher)
    job.read_until("ready", times=2)
    job.interrupt()
    assert_ranks_end(job.output)


@needs_backend
@pytest.mark.skipif(os.getuid() != 0, reason="ci/hosts needs root")
@pytest.mark.parametrize("is_killed", [False, True])
def test_torchrun_on_two_hosts(start, is_killed):
    statement = "os.kill(os.getpid(), signal.SIGKILL)" if is_killed else "pass"
    job = start(PROGRAM.format(statement=statement), "torchrun on hosts")
    statuses = re.findall(r"torchrun ended with (\d+)", job.succeed())
    assert statuses == ["1" if is_killed else "0"] * 2, job.output
    assert ("SIGKILL" in job.output) == is_killed
    assert_ranks_end(job.output)


@needs_backend
@each_launcher
def test_a_second_world_a_data_loader_and_a_rank_that_works_on_alone(start, launcher):
    script = """
    import datetime, time
    import torch, torch.distributed as dist
    for _ in range(2):
        dist.init_process_group("meshard", timeout=datetime.timedelta(seconds=60))
        for values in torch.utils.data.DataLoader([1.0, 2.0], num_workers=1):
            dist.all_reduce(values)
        assert values.item() == 4
        rank = dist.get_rank()
        dist.destroy_process_group()
    if rank == 0:
        time.sleep(3)
        print("finished")
    """
    output = start(script, launcher, MESHARD_TIMEOUT="2").succeed()
    assert "finished" in output
    assert "error" not in output.lower()


@needs_backend
@each_launcher
def test_stands_in_for_gloo(start, launcher):
    script = """
    import torch, torch.distributed as dist
    from accelerate import Accelerator
    accelerator = Accelerator(cpu=True)
    assert accelerator.reduce(torch.ones(1), "sum").item() == 2
    for group in (dist.group.WORLD, dist.new_group(backend="gloo")):
        assert type(group._get_backend(torch.device("cpu"))).__module__ == "meshard.torch.backend"
    """
    pytest.importorskip("accelerate")
    address = {"MASTER_ADDR": "127.0.0.1"} if launcher == "mpirun" else {}
    start(script, launcher, MESHARD_REPLACE_GLOO="on", **address).succeed()


@needs_backend
def test_ddp_in_a_thread_that_outlives_the_main_thread(start):
    script = """
    import threading, time
    import torch, torch._dynamo
    torch.distributed.init_process_group("meshard")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    def train():
        time.sleep(0.5)
        model(torch.ones(2)).sum().backward()
        print("trained")
    threading.Thread(target=train).start()
    """
    assert start(script).succeed().count("trained") == 2


@needs_backend
def test_a_futures_callback_finishes_before_the_interpreter_ends(start):
    script = """
    import threading, time
    import torch, torch.distributed as dist
    dist.init_process_group("meshard")
    has_begun = threading.Event()
    def callback(_):
        has_begun.set()
        time.sleep(1)
        print("called back")
    time.sleep(0.5 * dist.get_rank())
    dist.all_reduce(torch.ones(1), async_op=True).get_future().then(callback)
    has_begun.wait()
    """
    assert start(script).succeed().count("called back") == 2


@needs_backend
def test_the_backend_refuses_to_run_without_a_progress_thread(start):
    job = start(PROGRAM.format(statement="pass"), MESHARD_PROGRESS="caller")
    assert "the meshard backend needs its progress thread" in job.fail()


@needs_backend
def test_processes_that_python_spawns(start, tmp_path):
    script = """
    import sys
    import torch, torch.distributed as dist
    def run(rank, path):
        dist.init_process_group("meshard", f"file://{path}", rank=rank, world_size=3)
        values = torch.tensor([rank])
        dist.all_reduce(values)
        assert values.item() == 3
    if __name__ == "__main__":
        torch.multiprocessing.spawn(run, [sys.argv[1]], nprocs=3)
    """
    start(script, launcher=None, arguments=[tmp_path / "store"]).succeed()


@pytest.mark.parametrize("backend", [None, "gloo"])
def test_fully_shard_under_torchrun_needs_no_meshard_backend(start, backend):
    script = f"""
    import meshard, torch
    from meshard.torch import fully_shard
    if {backend!r}:
        torch.distributed.init_process_group({backend!r})
    model = fully_shard(torch.nn.Linear(64, 64))
    model(torch.ones(64)).sum().backward()
    assert model.bias.grad.full_tensor().tolist() == [1] * 64
    assert meshard.Context().size == 2
    """
    start(script, "torchrun").succeed()


@pytest.mark.parametrize(
    ("program", "message"),
    [
        ("/bin/false", "mpiexec has failed"),
        ("/nowhere", "did not find /nowhere; set MESHARD_MPIEXEC"),
    ],
)
def test_an_mpiexec_that_does_not_work_is_named(start, program, message):
    script = "import meshard; meshard.Context()"
    assert message in start(script, "torchrun", MESHARD_MPIEXEC=program).fail()


def test_importing_torch_loads_neither_meshard_nor_mpi(start):
    script = """
    import sys, torch
    assert "meshard" not in sys.modules and "libmpi" not in open("/proc/self/maps").read()
    """
    start(script, launcher=None).succeed()


def test_a_bad_setting_is_named(start):
    job = start("import torch", launcher=None, MESHARD_REPLACE_GLOO="yes")
    assert "MESHARD_REPLACE_GLOO is 'yes', but must be on, off, 1 or 0" in job.fail()


@pytest.mark.skipif(torch.__version__ >= "2.14", reason="the backend works")
def test_an_old_pytorch_is_named(start):
    output = start("import torch; torch.distributed.init_process_group('meshard')").fail()
    assert "the meshard backend needs PyTorch 2.14 or newer" in output
