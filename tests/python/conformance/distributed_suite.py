"""PyTorch's own distributed_test.py, from its wheel, on the backend that BACKEND names."""

import multiprocessing
import os

from torch.testing._internal.distributed import distributed_test

# The suite expects Gloo's own profiler events under that name, and of no third-party backend.
if os.environ.get("MESHARD_REPLACE_GLOO") == "on":
    distributed_test.PROFILING_SUPPORTED_BACKENDS.clear()
    distributed_test.SEND_RECV_PROFILING_SUPPORTED_BACKENDS.clear()

# Forking from a server that has imported PyTorch saves several seconds for each test.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload([distributed_test.__name__, "torch._dynamo", "meshard.torch"])


def _run_with(environment, target, *args, **kwargs):
    os.environ.update(environment)
    target(*args, **kwargs)


def _make_process(target, name, args, kwargs):
    """Each test has a folder of its own, which it names in the environment."""
    arguments = (dict(os.environ), target, *args)
    return _processes.Process(target=_run_with, name=name, args=arguments, kwargs=kwargs)


class TestSuite(distributed_test.TestDistBackend, distributed_test.DistributedTest._DistTestBase):
    def setUp(self):
        super().setUp()
        self._start_processes(_make_process)
