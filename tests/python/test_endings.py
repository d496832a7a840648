"""How a job without PyTorch ends."""

import re

import meshard
import pytest

# Rank 1 runs the statement while the others wait for it.
PROGRAM = """
import os, signal, sys, time
import meshard, numpy
{opening}
    if context.rank == 1:
        sys.stdout.write("ready %d\\n" % os.getpid())
        {statement}
    else:
        sys.stdout.write("waiting %d\\n" % os.getpid())
    context.world.all_reduce(numpy.ones(4))
"""
OPENINGS = {
    "with": "with meshard.Context() as context:",
    "open": "if context := meshard.Context():",
    "mpi4py": "from mpi4py import MPI\nif context := meshard.Context(MPI.COMM_WORLD):",
}


def program(statement, opening="open"):
    return PROGRAM.format(statement=statement, opening=OPENINGS[opening])


@pytest.mark.parametrize("opening", OPENINGS)
def test_a_job_ends_quietly(start, opening):
    output = start(program("pass", opening)).succeed()
    assert re.sub(r"ready|waiting|\d|\s", "", output) == ""


@pytest.mark.parametrize("opening", OPENINGS)
def test_an_exception_on_one_rank_ends_the_job(start, opening):
    output = start(program("{}['key']", opening), ranks=3).fail()
    assert "KeyError: 'key'" in output
    assert re.search(r'job\.py", line \d+', output)


def test_the_other_ranks_print_no_traceback(start):
    output = start(program("1 / 0"), ranks=3).fail()
    assert output.count("Traceback") == 1
    assert "error: rank 1: ZeroDivisionError: division by zero (job.py:6)" in output


def test_open_files_are_flushed_before_the_job_ends(start, tmp_path):
    start(program(f"log = open({str(tmp_path / 'log')!r}, 'w'); log.write('kept'); 1 / 0")).fail()
    assert (tmp_path / "log").read_text() == "kept"


def test_an_exit_status_ends_the_job(start):
    assert "the program exited with status 3" in start(program("sys.exit(3)")).fail()


def test_a_rank_that_returns_early_ends_the_job(start):
    output = start(program("sys.exit(0)")).fail()
    assert re.search(
        r"job.py:9: rank 1 .* will not come to this call: its program has ended", output
    )


def test_a_killed_rank_ends_the_job(start):
    output = start(program("os.kill(os.getpid(), signal.SIGKILL)")).fail()
    assert re.search("signal 9|Killed", output)


def test_ctrl_c_interrupts_a_wait(start):
    script = """
    import os, signal, sys, threading, time
    import meshard, numpy
    world, values, gate = meshard.Context().world, numpy.ones(4), threading.Lock()
    if world.rank == 1:
        time.sleep(600)
    # Once the gate is open, the other thread runs only when the wait releases the GIL.
    sys.setswitchinterval(600)
    gate.acquire()
    threading.Thread(target=lambda: gate.acquire() and os.kill(os.getpid(), signal.SIGINT)).start()
    gate.release()
    world.all_reduce(values)
    """
    assert "error: rank 0: KeyboardInterrupt (job.py:11)" in start(script).fail()


def test_ctrl_c_to_mpirun_ends_the_job(start):
    job = start(program("time.sleep(600)"))
    job.read_until("waiting")
    job.read_until("ready")
    job.interrupt()


def test_a_handler_that_does_not_raise_leaves_the_wait_alone(start):
    script = """
    import signal, time
    import meshard, numpy
    world, calls, values = meshard.Context().world, [], numpy.ones(1)
    signal.signal(signal.SIGALRM, lambda *_: calls.append(1))
    if world.rank == 0:
        signal.setitimer(signal.ITIMER_REAL, 0.05)
    else:
        time.sleep(0.5)
    world.all_reduce(values)
    assert values[0] == 2 and len(calls) == 1 - world.rank
    """
    start(script).succeed()


def test_a_background_save_survives_an_exception(start, tmp_path):
    script = """
    import sys
    import meshard, numpy
    state = meshard.StateDict(meshard.Context().world)
    state.add("model", "values", numpy.ones(1 << 22))
    meshard.save_async(state, sys.argv[1])
    raise ValueError("after the save")
    """
    assert "after the save" in start(script, arguments=[tmp_path / "saved"]).fail()
    assert [tensor.shape for tensor in meshard.list_tensors(tmp_path / "saved")] == [(1 << 22,)]


def test_a_forked_child_leaves_the_parents_memory_alone(start):
    script = """
    import os
    import meshard
    view = meshard.Context().world.allocate(1 << 26, "uint8")
    view.numpy()[:] = 7
    if os.fork() == 0:
        del view
        os._exit(0)
    os.wait()
    assert view.numpy().min() == 7
    """
    start(script).succeed()


def test_a_forked_rank_finishes_its_save(start, tmp_path):
    script = """
    import multiprocessing, sys
    import meshard, numpy
    def run():
        state = meshard.StateDict(meshard.Context().world)
        state.add("model", "values", numpy.ones(1 << 24))
        meshard.save_async(state, sys.argv[1])
    multiprocessing.get_context("fork").Process(target=run).start()
    """
    start(script, launcher=None, arguments=[tmp_path / "saved"]).succeed()
    assert len(meshard.list_tensors(tmp_path / "saved")) == 1


@pytest.mark.parametrize("call", ["world.recv(values, 1 - world.rank)", "own.all_reduce(values)"])
def test_a_daemon_thread_in_a_call_does_not_crash_the_exit(start, call):
    script = f"""
    import threading, time
    import meshard, numpy
    world, values = meshard.Context().world, numpy.ones(1)
    own = world.split(world.rank)
    def run():
        while True:
            {call}
    threading.Thread(target=run, daemon=True).start()
    time.sleep(0.2)
    """
    start(script).succeed()


def test_an_exception_ends_the_job_although_a_thread_lives_on(start):
    statement = "import threading; threading.Thread(target=time.sleep, args=[600]).start(); 1 / 0"
    assert "error: rank 1: ZeroDivisionError" in start(program(statement)).fail()


def test_a_receive_from_a_rank_that_has_ended_is_an_error(start):
    script = """
    import meshard, numpy
    world = meshard.Context().world
    if world.rank == 0:
        world.recv(numpy.ones(1), 1)
    """
    assert "will not come to this call: its program has ended" in start(script).fail()


def test_runs_as_one_rank_and_imports_no_other_package(start):
    script = """
    import sys, meshard
    print(meshard.Context().size, {"numpy", "torch"} & sys.modules.keys())
    """
    assert start(script, launcher=None).succeed() == "1 set()\n"


def test_the_launcher_of_another_mpi_is_an_error(start):
    job = start(
        "import meshard; meshard.Context()", launcher=None, PMIX_RANK="0", SLURM_STEP_NUM_TASKS="2"
    )
    # MPICH notices this launcher itself.
    assert re.search("started 2 ranks, but MPI sees 1|launcher not compatible", job.fail())
