import array
import gc
import threading
import time
import weakref

import meshard
import numpy as np
import pytest


def values_of(rank, count=6, dtype="float32"):
    return (np.arange(count) + 10 * rank + 1).astype(dtype)


def all_values(group, **options):
    return np.stack([values_of(rank, **options) for rank in range(group.size)])


@pytest.fixture(params=["blocking", "request"])
def call(request, world):
    def run(name, *arguments, **options):
        if request.param == "blocking":
            assert getattr(world, name)(*arguments, **options) is None
        else:
            getattr(world, "i" + name)(*arguments, **options).wait()

    return run


@pytest.mark.parametrize("dtype", list(map(np.dtype, "dfebBhHiIqQFD")), ids=str)
def test_all_reduce_adds_each_dtype(world, call, dtype):
    values = values_of(world.rank, dtype=dtype)
    call("all_reduce", values)
    np.testing.assert_array_equal(values, all_values(world, dtype=dtype).sum(0))


@pytest.mark.parametrize(
    ("op", "reference"),
    [("max", np.maximum), ("min", np.minimum), ("prod", np.multiply), ("bit_xor", np.bitwise_xor)],
)
def test_all_reduce_takes_an_op(world, call, op, reference):
    result = np.empty(6, "int64")
    call("all_reduce", values_of(world.rank, dtype="int64"), result, op=op)
    np.testing.assert_array_equal(result, reference.reduce(all_values(world, dtype="int64")))


def test_a_reduction_casts_and_scales(world, call):
    result = np.empty(6, "float64")
    call("all_reduce", values_of(world.rank, dtype="float16"), result, factor=world.rank)
    np.testing.assert_array_equal(result, np.arange(world.size) @ all_values(world))


def test_reduce_changes_only_the_root(world, call):
    values, root = values_of(world.rank), world.size - 1
    call("reduce", values, root=root)
    expected = all_values(world).sum(0) if world.rank == root else values_of(world.rank)
    np.testing.assert_array_equal(values, expected)


def test_scans(world, call):
    inclusive, exclusive = values_of(world.rank), values_of(world.rank)
    call("scan", inclusive)
    call("exclusive_scan", exclusive)
    np.testing.assert_array_equal(inclusive, all_values(world)[: world.rank + 1].sum(0))
    np.testing.assert_array_equal(exclusive, all_values(world)[: world.rank].sum(0))


def test_reduce_scatter_accumulates(world, call):
    result = np.ones(2, "float32")
    call("reduce_scatter", values_of(world.rank, 2 * world.size), result, accumulate=True)
    total = all_values(world, count=2 * world.size).sum(0)
    np.testing.assert_array_equal(result, total.reshape(-1, 2)[world.rank] + 1)


def test_equal_slices(world, call):
    whole, own = np.zeros((world.size, 6), "float32"), np.zeros(6, "float32")
    call("all_gather", values_of(world.rank), whole)
    np.testing.assert_array_equal(whole, all_values(world))
    call("scatter", 2 * whole if world.rank == 0 else None, own, root=0)
    np.testing.assert_array_equal(own, 2 * values_of(world.rank))
    call("gather", own, whole if world.rank == 0 else None, root=0)
    call("broadcast", whole, root=0)
    np.testing.assert_array_equal(whole, 2 * all_values(world))
    call("all_to_all", whole)
    np.testing.assert_array_equal(whole, np.tile(own, (world.size, 1)))


def test_counts_are_rows(world, call):
    counts = list(range(world.size))
    expected = np.repeat(counts, counts)[:, None] * np.ones(3)
    own, whole = np.full((world.rank, 3), float(world.rank)), np.empty_like(expected)
    call("all_gather", own, whole, counts=counts)
    np.testing.assert_array_equal(whole, expected)
    call("reduce_scatter", expected, own, counts=counts)
    np.testing.assert_array_equal(own, world.rank * world.size)
    call("gather", own, whole, root=0, counts=counts)
    call("scatter", whole + 1, own, root=0, counts=counts)
    np.testing.assert_array_equal(own, world.rank * world.size + 1)


def test_all_to_all_moves_structured_rows(world, call):
    particle = np.dtype([("source", "int32"), ("place", "float64", 3)])
    sent_counts = [peer + world.rank for peer in range(world.size)]
    sent = np.zeros(sum(sent_counts), particle)
    sent["source"] = world.rank
    counts = world.receive_counts(sent_counts)
    received = np.empty(sum(counts), particle)
    call("all_to_all", sent, received, input_counts=sent_counts, output_counts=counts)
    np.testing.assert_array_equal(received["source"], np.repeat(range(world.size), sent_counts))


def test_exchange_along_a_line(world, call):
    after = world.rank + 1 if world.rank + 1 < world.size else None
    before = world.rank - 1 if world.rank else None
    received = np.zeros(6, "float32")
    call("exchange", values_of(world.rank), received, to=after, source=before)
    np.testing.assert_array_equal(received, 0 if before is None else values_of(before))


def test_messages_from_any_source(world):
    if world.rank > 0:
        world.send(values_of(world.rank, world.rank), 0, tag=7)
        return
    for _ in range(1, world.size):
        received = np.zeros(world.size, "float32")
        request = world.irecv_up_to(received, meshard.ANY_SOURCE, tag=meshard.ANY_TAG)
        request.wait()
        info = request.message
        assert (info.tag, info.count) == (7, info.source)
        np.testing.assert_array_equal(received[: info.count], values_of(info.source, info.count))


def test_takes_any_buffer_and_any_dlpack(world):
    numbers, only_dlpack = array.array("i", [1, 2]), world.allocate(2, np.float64)
    world.all_reduce(numbers)
    world.all_reduce(np.ones(2), only_dlpack)
    assert list(numbers) == [world.size, 2 * world.size]
    np.testing.assert_array_equal(only_dlpack.numpy(), world.size)


def test_allocated_memory_is_not_copied_and_outlives_its_context():
    with meshard.Context() as context:
        view = context.world.allocate((2, 1 << 16), "float32")
        values, same = view.numpy(), np.from_dlpack(view)
        values[:] = 1
        context.world.all_reduce(values)
        size = context.size
    del view, context
    gc.collect()
    assert values.shape == (2, 1 << 16)
    np.testing.assert_array_equal(same, size)


def test_a_dropped_request_keeps_its_arrays_until_it_is_complete(world):
    if world.size == 1:
        pytest.skip("the call is complete at once")
    side, values = world.duplicate(), np.ones(1 << 18)
    reference = weakref.ref(values)
    if world.rank == 0:
        side.iall_reduce(values)
        del values
        gc.collect()
        assert reference() is not None
    world.barrier()
    if world.rank > 0:
        side.all_reduce(values)
        np.testing.assert_array_equal(values, world.size)
        del values
    side.barrier()
    deadline = time.monotonic() + 60
    while reference() is not None and time.monotonic() < deadline:
        time.sleep(0.001)
    assert reference() is None


def test_a_callback_runs_without_a_wait(world):
    values, results, ended = np.ones(4), [], threading.Event()
    world.iall_reduce(values).then(lambda error: (results.append(error), ended.set()))
    assert ended.wait(60)
    assert results == [None]
    np.testing.assert_array_equal(values, world.size)


def test_a_wait_releases_the_gil(world):
    """The ranks enter two barriers in opposite orders, so one thread must not block the other."""
    groups = [world.duplicate(), world.duplicate()][:: 1 if world.rank % 2 else -1]
    passed = []
    later = threading.Timer(0.05, lambda: passed.append(groups[1].barrier()))
    later.start()
    groups[0].barrier()
    later.join()
    assert passed == [None]


def test_groups_and_meshes(context, world):
    odd = world.split(1 if world.rank % 2 else None, key=-world.rank, name="odd")
    if world.rank % 2:
        assert (odd.name, odd.ranks) == ("odd", list(range(1, world.size, 2))[::-1])
    else:
        assert odd is None
    assert context.make_group([world.rank]).size == 1
    mesh = meshard.Mesh(context, {"y": 1, "x": -1})
    assert list(mesh.axes.items()) == [("y", 1), ("x", world.size)]
    assert mesh.group("x").rank == mesh.coordinate("x") == world.rank
    assert mesh.neighbor("x", -1) == (world.rank - 1 if world.rank else None)
    assert mesh.at("x", 0).ranks == [0]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (np.ones((4, 4))[:, 0], "the output is not contiguous"),
        (np.ones((2, 3), order="F"), "the output is not contiguous"),
        (np.broadcast_to(1.0, 1), "the output is read-only"),
        (np.ones(2, ">f4"), 'format ">f", but must hold numbers in this machine\'s byte order'),
        (np.array([None]), 'format "O", but must hold numbers'),
        (np.zeros(1, [("x", "O")]), "but must hold numbers"),
        (np.ones(2, np.longdouble), 'format "g", but must hold numbers'),
    ],
)
def test_refuses_an_array(world, refused, values, message):
    with refused(message):
        world.all_reduce(values)


def test_refuses_other_arguments(world, refused):
    with pytest.raises(TypeError, match="is a list, but must be an array"):
        world.all_reduce([1.0])
    with refused("the op is 'mean', but must be one of sum, avg"):
        world.all_reduce(np.ones(1), op="mean")
    with refused("structured arrays of different dtypes"):
        world.all_gather(np.ones(world.size, "i4,i4"), np.ones(1, "i4,i4,i4"))
    if world.size > 1:
        with refused("record"):
            world.all_to_all(np.ones(1, [("CO", "float64", world.size)]))
    with refused("needs both input_counts and output_counts"):
        world.all_to_all(np.ones(1), np.ones(1), input_counts=[1])


def test_an_error_names_the_python_lines(world, refused):
    context = meshard.Context()
    if context.size == 1:
        context.close()
        pytest.skip("one rank cannot disagree")
    with refused(r"disagree.*test_collectives\.py:\d+", "mismatch") as raised:
        context.world.all_reduce(np.ones(1 + context.rank))
    assert "test_collectives.py" in raised.value.flight_record
    # A rank that is still in the call would learn of the failure, and not of the mismatch.
    world.barrier()
    context.fail("the test is over")
    with refused("the context has ended", "misuse"):
        _ = context.world


def test_a_context_from_mpi4py(world):
    mpi = pytest.importorskip("mpi4py.MPI")
    half = mpi.COMM_WORLD.Split(world.rank % 2)
    with meshard.Context(half) as context:
        values = np.array([world.rank])
        context.world.all_reduce(values)
        assert (context.rank, values[0]) == (half.rank, half.allreduce(world.rank))
    half.Free()
