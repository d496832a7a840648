"""The torch.distributed backend, beyond what PyTorch's own suite checks."""

import copy
import time
import weakref
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.checkpoint as dcp
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel
from training import Net, assert_same_gradients, batch, own

pytestmark = pytest.mark.skipif(torch.__version__ < "2.14", reason="the backend needs 2.14")


def matrix(rank):
    return torch.arange(24.0).reshape(6, 4) + 100 * rank


def without_scalars():
    """FSDP2 and PowerSGD take no parameter without dimensions."""
    model = Net()
    for layer in model.layers:
        layer.gain = torch.nn.Parameter(layer.gain.reshape(1))
    return model


@pytest.fixture
def mesh(world):
    return init_device_mesh(torch.get_default_device().type, (world.size,))


@pytest.fixture(params=["blocking", "wait", "future"])
def call(request):
    def run(function, *arguments, **options):
        work = function(*arguments, **options, async_op=request.param != "blocking")
        if request.param != "blocking":
            (work if request.param == "wait" else work.get_future()).wait()

    return run


def test_a_column_is_reduced_and_its_neighbors_are_not(world, call):
    values, expected = matrix(world.rank), matrix(world.rank)
    call(dist.all_reduce, values[:, 1])
    expected[:, 1] = sum(matrix(rank)[:, 1] for rank in range(world.size))
    torch.testing.assert_close(values, expected)


def test_ranks_may_have_different_strides(world, call):
    def arranged(tensor):
        return tensor.T.contiguous().T if world.rank % 2 else tensor.clone()

    everyone = [matrix(rank) for rank in range(world.size)]
    values = arranged(matrix(world.rank))
    call(dist.broadcast, values, 0)
    torch.testing.assert_close(values, matrix(0))
    whole = arranged(torch.zeros(6 * world.size, 4))
    call(dist.all_gather_into_tensor, whole, arranged(matrix(world.rank)))
    torch.testing.assert_close(whole, torch.cat(everyone))
    call(dist.reduce_scatter_tensor, values, whole, op=ReduceOp.AVG)
    torch.testing.assert_close(values, matrix(world.rank))
    parts = [arranged(torch.zeros(6, 4)) for _ in everyone]
    call(dist.all_to_all, parts, [values] * world.size)
    torch.testing.assert_close(parts, everyone)
    call(dist.all_to_all_single, whole, whole)
    torch.testing.assert_close(whole, matrix(world.rank).repeat(world.size, 1))


def test_pytorch_can_read_every_flag_of_the_backend():
    backend, base = dist.group.WORLD._get_backend(torch.device("cpu")), torch._C._distributed_c10d
    properties = [name for name, each in vars(base.Backend).items() if isinstance(each, property)]
    flags = [name for name in properties if "supports_" in name]
    assert [flag for flag in flags if getattr(backend, flag)] == ["supports_splitting"]


@pytest.mark.parametrize("backend", ["meshard", "gloo"])
def test_a_handle_can_be_polled_and_asked_for_its_results(world, backend):
    group, values = dist.new_group(backend=backend), torch.ones(3)
    work, deadline = dist.all_reduce(values, group=group, async_op=True), time.monotonic() + 30
    while not work.is_completed():
        assert time.monotonic() < deadline
    assert values.tolist() == work.result()[0].tolist() == [world.size] * 3
    if world.rank == 0:
        sources = [dist.recv(values, group=group) for _ in range(1, world.size)]
        assert sorted(sources) == list(range(1, world.size))
    else:
        dist.send(values, 0, group=group)
    dist.barrier()
    dist.destroy_process_group(group)


def test_a_group_works_in_pytorchs_debug_mode(world):
    before = dist.get_debug_level()
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group, values = dist.new_group(), torch.ones(1)
    dist.set_debug_level(before)
    dist.all_reduce(values, group=group)
    assert values.item() == world.size
    dist.destroy_process_group(group)


def test_strided_messages_in_a_ring(world):
    if world.size == 1:
        pytest.skip("it needs a peer")
    received, before = torch.zeros(6, 4), (world.rank - 1) % world.size
    send = dist.P2POp(dist.isend, matrix(world.rank)[:, 2], (world.rank + 1) % world.size)
    for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, received[:, 0], before)]):
        work.wait()
    torch.testing.assert_close(received[:, 0], matrix(before)[:, 2])
    assert not received[:, 1:].any()


def test_staged_calls_keep_their_order_without_a_wait(world):
    values, parts = matrix(0).T, [torch.zeros(1) for _ in range(world.size)]
    for _ in range(2):
        dist.all_reduce(values, async_op=True)
    older = dist.all_gather(parts, torch.ones(1), async_op=True)
    dist.barrier()
    assert torch.cat(parts).tolist() == [1] * world.size
    dist.all_gather(parts, torch.full((1,), 2.0))
    older.wait()
    assert torch.cat(parts).tolist() == [2] * world.size
    torch.testing.assert_close(values, world.size**2 * matrix(0).T)


def test_a_request_outlives_a_change_of_its_tensors_memory(world):
    values = torch.ones(1 << 20, device="cpu")
    request, storage = world.iall_reduce(values), weakref.ref(values.untyped_storage())
    values.data = torch.zeros(1, device="cpu")
    assert storage() is not None
    request.wait()
    assert storage() is None


def test_uneven_lists(world, call):
    parts = [torch.zeros(rank, 2) for rank in range(world.size)]
    call(dist.all_gather, parts, torch.full((world.rank, 2), 1.0 + world.rank))
    own_part = torch.zeros(world.rank, 2)
    call(dist.reduce_scatter, own_part, parts)
    torch.testing.assert_close(own_part, torch.full_like(own_part, world.size * (1 + world.rank)))


def test_lazy_conjugates_and_parameters(world):
    values = torch.full((2,), 1 + 2j * (world.rank + 1)).conj()
    parts = [torch.zeros_like(values) for _ in range(world.size)]
    dist.group.WORLD.allgather([parts], [values]).wait()
    assert parts[0][0] == 1 - 2j
    parameter = torch.nn.Parameter(matrix(world.rank).T)
    dist.broadcast(parameter, 0)
    torch.testing.assert_close(parameter.detach(), matrix(0).T)


def test_operations_that_gloo_lacks(world):
    flags = torch.tensor([True, world.rank == 0, False])
    dist.all_reduce(flags)
    assert flags.view(torch.uint8).tolist() == [1, 1, 0]
    values = torch.ones(2)
    dist.all_reduce(values, dist._make_nccl_premul_sum(0.5))
    assert values.tolist() == [world.size / 2] * 2


def test_a_sparse_sum(world):
    values = torch.eye(world.size + 1)[[0, world.rank + 1]].sum(0).to_sparse()
    dist.all_reduce(values)
    assert values.to_dense().tolist() == [world.size] + [1] * world.size


@pytest.mark.parametrize("hook", [None, default_hooks.allreduce_hook, "powerSGD"])
def test_ddp(hook):
    plain = without_scalars()
    model = DistributedDataParallel(copy.deepcopy(plain), find_unused_parameters=True)
    if hook == "powerSGD":
        # Its callbacks communicate and wait. At full rank it loses nothing.
        state = powerSGD_hook.PowerSGDState(None, 12, 2, min_compression_rate=0)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook:
        model.register_comm_hook(None, hook)
    for step in range(3):
        model(own(batch(step))).backward()
        plain(batch(step)).backward()
    assert_same_gradients(model, plain, 1e-3 if hook == "powerSGD" else 1e-5)


def test_the_calls_of_a_hooks_callbacks_have_one_order_on_all_ranks(world):
    def hook(_state, bucket):
        def average(future):
            if world.rank == 0:
                time.sleep(0.02)
            ranks = torch.ones(1)
            dist.all_reduce(ranks)
            return future.value()[0] / ranks

        # The others complete last, so their callbacks tend to run at once.
        time.sleep(0.01 * world.rank)
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(average)

    plain = without_scalars()
    model = DistributedDataParallel(
        copy.deepcopy(plain), find_unused_parameters=True, bucket_cap_mb=0.005
    )
    model.register_comm_hook(None, hook)
    model(own(batch(0))).backward()
    plain(batch(0)).backward()
    assert_same_gradients(model, plain)


def test_pytorchs_fsdp_and_checkpoints(mesh, folder):
    plain, other = without_scalars(), without_scalars()
    model = copy.deepcopy(plain)
    for each in (*model.layers, model, other):
        fully_shard(each, mesh=mesh)
    model(own(batch(0))).backward()
    plain(batch(0)).backward()
    torch.testing.assert_close(model.head.weight.grad.full_tensor(), plain.head.weight.grad)
    dcp.async_save(model.state_dict(), checkpoint_id=folder).result()
    dcp.load(other.state_dict(), checkpoint_id=folder)
    assert torch.equal(other.head.weight.full_tensor(), plain.head.weight)


def test_dtensor_and_functional_collectives(world, mesh):
    tensor = distribute_tensor(matrix(0), mesh, [Shard(0)])
    product = tensor.T @ tensor.redistribute(mesh, [Shard(1)]).redistribute(mesh, [Shard(0)])
    assert world.size == 1 or product.placements == (Partial(),)
    product = product.redistribute(mesh, [Shard(0)]).redistribute(mesh, [Replicate()])
    torch.testing.assert_close(product.to_local(), matrix(0).T @ matrix(0))
    totals = functional.all_reduce_coalesced([torch.ones(2), torch.ones(3)], "sum", mesh)
    assert [total.sum().item() for total in totals] == [2 * world.size, 3 * world.size]


def test_coalescing_and_objects(world):
    values = [torch.ones(2), torch.ones(3)]
    with dist._coalescing_manager(device=values[0].device, async_ops=True) as manager:
        for each in values:
            dist.all_reduce(each)
    manager.wait()
    assert torch.cat(values).tolist() == [world.size] * 5
    objects = [None] * world.size
    dist.all_gather_object(objects, "x" * world.rank)
    assert objects == ["x" * rank for rank in range(world.size)]


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch splits only groups of GPUs")
def test_split_group(world):
    halves = [list(range(first, world.size, 2)) for first in range(min(2, world.size))]
    total = torch.tensor([world.rank])
    dist.all_reduce(total, group=dist.split_group(split_ranks=halves))
    assert total.item() == sum(halves[world.rank % 2])


def test_a_wait_with_a_limit_leaves_the_call_running(world, refused):
    if world.size == 1:
        pytest.skip("it needs a peer")
    values = torch.ones(1, device="cpu")
    if world.rank == 0:
        work = dist.all_reduce(values, async_op=True)
        with refused("not complete within 0.05 s", "timeout"):
            work.wait(timedelta(seconds=0.05))
    world.barrier()
    work.wait() if world.rank == 0 else dist.all_reduce(values)
    assert values.item() == world.size


def test_a_future_carries_the_error(world):
    if world.size == 1:
        pytest.skip("it needs a peer")
    values = torch.ones(1 + world.rank, device="cpu")
    with pytest.raises(RuntimeError, match=r"disagree.*test_backend\.py"):
        dist.all_reduce(values, group=dist.new_group(), async_op=True).get_future().wait()


def test_a_rank_that_destroys_its_group_early_is_named(world, refused):
    if world.size == 1:
        pytest.skip("it needs a peer")
    group = dist.new_group()
    if world.rank > 0:
        with refused("rank 0 .* has destroyed the process group", "peer_failed"):
            dist.barrier(group)
    dist.destroy_process_group(group)
    world.barrier()


def test_refusals(world, refused):
    with refused("reduces sparse tensors only with ReduceOp.SUM"):
        dist.all_reduce(torch.ones(2).to_sparse(), ReduceOp.MAX)
    with refused("bit_and.*f32"):
        dist.all_reduce(torch.ones(2), ReduceOp.BAND)
    with refused("has a dtype that meshard lacks"):
        dist.all_reduce(torch.empty(2, dtype=torch.float8_e4m3fnuz))
    with refused("must have one dtype"):
        dist.all_gather_into_tensor(torch.ones(world.size).half(), torch.ones(1))
    with refused("do not add up to the tensor's 3 rows"):
        dist.all_to_all_single(torch.ones(3), torch.ones(3), [4] * world.size, [4] * world.size)
    dist.barrier()
