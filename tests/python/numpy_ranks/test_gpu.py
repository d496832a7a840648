"""Arrays on a GPU, real or simulated. They run if TEST_DEVICE is cuda."""

import os

import meshard
import numpy as np
import pytest

pytestmark = pytest.mark.skipif(os.environ.get("TEST_DEVICE") != "cuda", reason="it needs a GPU")


@pytest.fixture(scope="module")
def context():
    return meshard.Context(device="cuda", timeout=60)


class OnGpu:
    """An array of this rank alone. It needs no library for GPUs, so it works in the simulator."""

    def __init__(self, context, values):
        self.rank = context.rank
        meshes = [meshard.Mesh(context, {"x": 1}, ranks=[rank]) for rank in range(context.size)]
        self.tensor = meshard.DistTensor(meshes[self.rank], values.shape, values.dtype)
        self.tensor.scatter(values, root=self.rank)
        self.view = self.tensor.local

    def numpy(self):
        values = np.empty(self.tensor.shape, self.tensor.dtype)
        self.tensor.all_gather(values)
        return values


def test_collectives_through_dlpack(context, world):
    own = OnGpu(context, np.full(1000, world.rank + 1, "float32"))
    whole = OnGpu(context, np.zeros((world.size, 1000), "float16"))
    assert (own.view.device, own.view.__dlpack_device__()) == ("cuda", (2, context.gpu))
    world.all_gather(own.view, whole.view)
    world.iall_reduce(own.view).wait()
    np.testing.assert_array_equal(whole.numpy()[:, 7], np.arange(world.size) + 1)
    np.testing.assert_array_equal(own.numpy(), world.size * (world.size + 1) / 2)


def test_a_stream_waits_for_a_request_that_was_dropped(context, world):
    values = OnGpu(context, np.ones(1 << 16, "float32"))
    world.iall_reduce(values.view).wait_on(0)
    np.testing.assert_array_equal(values.numpy(), world.size)


def test_halos_and_checkpoints(context, world, folder):
    mesh, whole = meshard.Mesh(context, {"x": -1}), np.arange(35.0).reshape(7, 5)
    saved = meshard.DistTensor(mesh, whole.shape, "float64", "x,-", ghosts=meshard.Ghosts(1))
    saved.scatter(whole, root=0)
    saved.fill_ghosts()
    loaded = OnGpu(context, np.zeros_like(whole))
    for value, call in ((saved, meshard.save), (loaded.view, meshard.load)):
        state = meshard.StateDict(world)
        state.add("model", "field", value)
        call(state, folder / "a")
    assert saved.sum() == whole.sum()
    np.testing.assert_array_equal(loaded.numpy(), whole)


def test_refusals(context, world, refused):
    values = OnGpu(context, np.ones(4))
    with refused("lies on a GPU; use torch.from_dlpack"):
        values.view.numpy()
    with refused("host"):
        world.all_reduce(values.view, np.ones(4))


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_call_follows_the_work_on_its_librarys_stream(context, world, name):
    library = pytest.importorskip(name)
    stream = library.cuda.Stream(**({"non_blocking": True} if name == "cupy" else {}))
    with stream if name == "cupy" else library.cuda.stream(stream):
        values = library.from_dlpack(world.allocate(1 << 24, "float32"))
        for _ in range(100):
            values += 1
        world.all_reduce(values)
        values += 1
        world.iall_reduce(values).wait_on(stream.ptr if name == "cupy" else stream.cuda_stream)
        assert float(values.min()) == float(values.max()) == (100 * world.size + 1) * world.size
