import gc
import math

import meshard
import numpy as np
import pytest

WHOLE = np.arange(35.0).reshape(7, 5)


@pytest.fixture
def mesh(context):
    return meshard.Mesh(context, {"x": -1})


def make(mesh, split="x,-", **options):
    tensor = meshard.DistTensor(mesh, WHOLE.shape, "float64", split, **options)
    tensor.local.numpy()[:] = WHOLE[tensor.box.slices]
    return tensor


def whole_of(tensor):
    whole = np.empty(tensor.shape, tensor.dtype)
    tensor.all_gather(whole)
    return whole


def test_scatter_redistribute_and_gather(mesh, world):
    rows = meshard.DistTensor(mesh, WHOLE.shape, np.float64, "x,-")
    rows.scatter(WHOLE if world.rank == 0 else None, root=0)
    columns = rows.redistribute("-,x", dtype="float32")
    np.testing.assert_array_equal(columns.local.numpy(), WHOLE[columns.box.slices])
    whole = np.zeros_like(WHOLE)
    columns.gather(whole if world.rank == 0 else None, root=0)
    np.testing.assert_array_equal(whole, WHOLE if world.rank == 0 else 0)


def test_partial_terms_add_up(mesh, world):
    total = meshard.DistTensor(mesh, WHOLE.shape, "float64", "x,-")
    total.copy_from(make(mesh, None, partial={"x": "sum"}))
    np.testing.assert_array_equal(whole_of(total), world.size * WHOLE)


def test_statistics(mesh):
    tensor = make(mesh)
    assert (tensor.sum(), tensor.mean(), tensor.dot(tensor)) == (595, 17, (WHOLE**2).sum())
    assert (tensor.norm(), tensor.norm("max")) == (math.sqrt((WHOLE**2).sum()), 34)
    assert (tensor.min(), tensor.max()) == ((0, (0, 0)), (34, (6, 4)))


def test_random_fills_do_not_depend_on_the_split(mesh):
    rows, columns = make(mesh), make(mesh, "-,x")
    for tensor in (rows, columns):
        tensor.fill_normal(3, deviation=0.5)
    np.testing.assert_array_equal(whole_of(rows), whole_of(columns))
    assert 0.2 < whole_of(rows).std() < 0.8


def expected_with_ghosts(box):
    (row, column), (rows, columns) = box.offset, box.shape
    return np.pad(WHOLE, 1, "wrap")[row : row + rows + 2, column : column + columns + 2]


def test_fills_ghost_cells(mesh):
    tensor = make(mesh, ghosts=meshard.Ghosts(1, periodic=True, corners=True))
    tensor.fill_ghosts()
    np.testing.assert_array_equal(
        tensor.local_with_ghosts.numpy(), expected_with_ghosts(tensor.box)
    )


def test_a_plan_fills_wrapped_arrays_in_any_order(mesh, world):
    box = meshard.box_of(mesh, WHOLE.shape, "x,-", world.rank)
    ghosts = meshard.Ghosts([1, 1], periodic=[True, True], corners=True)
    arrays = [np.pad(WHOLE[box.slices], 1).copy(order) for order in "CF"]
    fields = [meshard.DistTensor.wrap(mesh, WHOLE.shape, "x,-", a, ghosts=ghosts) for a in arrays]
    plan = meshard.HaloExchange(fields)
    plan.begin_fill(fields)
    plan.finish()
    for array in arrays:
        np.testing.assert_array_equal(array, expected_with_ghosts(box))


def test_a_tensor_and_its_array_keep_each_other_alive(mesh, world):
    box = meshard.box_of(mesh, (1 << 20,), "x", world.rank)
    wrapped = meshard.DistTensor.wrap(mesh, (1 << 20,), "x", np.ones(box.shape))
    local = make(mesh).local.numpy()
    gc.collect()
    assert wrapped.sum() == 1 << 20
    np.testing.assert_array_equal(local, WHOLE[make(mesh).box.slices])


def test_refusals(mesh, refused):
    with refused(r"has the shape \[5, 7\], but the tensor has \[7, 5\]"):
        make(mesh).all_gather(np.empty((5, 7)))
    with refused("a stride that is negative"):
        meshard.DistTensor.wrap(mesh, (4,), None, np.ones(4)[::-1])
    with refused("NumPy has no bfloat16"):
        meshard.DistTensor(mesh, (4,), "bfloat16").local.numpy()
    with refused("the dtype is 'f32', but must be one of float64, float32"):
        meshard.DistTensor(mesh, (4,), "f32")
