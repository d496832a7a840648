import os

import meshard.torch
import pytest
import torch
import torch.distributed as dist


@pytest.fixture(scope="session", autouse=True)
def process_group():
    """Before 2.14 there is no meshard backend, and meshes and PyTorch's checkpoints need one."""
    context = meshard.torch.context()
    if os.environ.get("TEST_DEVICE") == "cuda":
        torch.cuda.set_device(context.local_rank % torch.cuda.device_count())
        torch.set_default_device("cuda")
    dist.init_process_group("meshard" if torch.__version__ >= "2.14" else "gloo")


@pytest.fixture
def world():
    return meshard.torch.context().world


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
