"""fully_shard on modules of many shapes, against one plain PyTorch process."""

import contextlib
import copy
import dataclasses
import gc
import weakref
from functools import partial

import meshard.torch
import pytest
import torch
import torch.distributed as dist
from meshard.torch import MixedPrecisionPolicy, fully_shard
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint
from training import (
    WIDTH,
    Block,
    Net,
    assert_same_gradients,
    assert_same_parameters,
    batch,
    mean_over_ranks,
    own,
    shard_layers,
    train_both,
)


def shard_each(model):
    for module in (model.embedding, *model.layers, model.head, model):
        fully_shard(module)


def shard_nested(model):
    for layer in model.layers:
        fully_shard(layer.up)
        fully_shard([layer.norm, layer.down])
    shard_layers(model)


def shard_with_prefetch(model):
    shard_layers(model)
    model.layers[0].set_modules_to_forward_prefetch(model.layers[1:4])


PLANS = {
    "layers": shard_layers,
    "root": fully_shard,
    "each": shard_each,
    "nested": shard_nested,
    "kept": partial(shard_layers, reshard_after_forward=False),
    "resharded": partial(shard_layers, reshard_after_forward=True),
    "within a node": partial(shard_layers, reshard_after_forward=2),
    "offloaded": partial(shard_layers, offload_policy=meshard.torch.CPUOffloadPolicy()),
    "prefetch": shard_with_prefetch,
}


@pytest.fixture(params=["layers", "each", "nested"])
def plan(request):
    return PLANS[request.param]


@pytest.mark.parametrize("name", PLANS)
def test_trains_as_one_process(name):
    train_both(Net(), PLANS[name])


def test_each_rank_keeps_a_share(world):
    model = shard_layers(Net())
    counts = torch.tensor([p.to_local().numel() for p in model.parameters()], device="cpu")
    assert counts.sum() < sum(p.numel() for p in model.parameters()) / world.size + 1000
    world.all_reduce(counts)
    assert counts.tolist() == [parameter.numel() for parameter in model.parameters()]


def test_hybrid_meshes(world):
    device = torch.get_default_device().type
    for replicas in {world.size, 2 - world.size % 2}:
        mesh = init_device_mesh(device, (replicas, world.size // replicas))
        train_both(Net(), partial(shard_layers, mesh=mesh))
        train_both(Net(), partial(shard_layers, mesh=(replicas, -1)))


def test_a_model_on_each_slice_of_a_mesh(world):
    shape, names = (world.size, 1), ("stage", "data")
    mesh = init_device_mesh(torch.get_default_device().type, shape, mesh_dim_names=names)
    plain = Net(layers=world.rank + 1)
    model = shard_layers(copy.deepcopy(plain), mesh=mesh["data"])
    for each in (model, plain):
        each(batch(world.rank)).backward()
    assert_same_gradients(model, plain)


def test_replicas_start_equal_whatever_their_seeds(world):
    plain = Net()
    model = shard_layers(copy.deepcopy(plain), mesh=(world.size, 1))
    meshard.torch.AdamW(model.parameters())
    model.head.weight.data.add_(world.rank)
    model(batch(0))
    assert_same_parameters(model, plain, 0)


def test_tied_weights(plan):
    model = Net()
    model.head.weight = model.embedding.weight
    model.layers[3].up.weight = model.layers[1].up.weight
    model = train_both(model, plan)
    assert model.head.weight is model.embedding.weight


def test_a_layer_that_runs_twice_and_one_that_never_runs(plan):
    class Looping(Net):
        def run_layers(self, x):
            for index in (4, 0, 2, 0, 0, 1):
                x = self.layers[index](x)
            return x

    train_both(Looping(), plan)


def test_frozen_parameters(plan):
    model = Net()
    for module in (model.embedding, model.layers[0], model.layers[2], model.layers[3].up):
        module.requires_grad_(False)
    train_both(model, plan)


def test_freezing_and_unfreezing_after_sharding():
    plain = Net()
    plain.layers[1].requires_grad_(False)
    model = shard_layers(copy.deepcopy(plain))
    for step in range(4):
        for each, tokens in ((model, own(batch(step))), (plain, batch(step))):
            each.layers[1].requires_grad_(step % 2 == 1)
            each.head.requires_grad_(step > 1)
            each.zero_grad()
            each(tokens).backward()
        assert_same_gradients(model, plain)


def test_a_parameter_that_only_some_ranks_use(world):
    class Optional(nn.Module):
        def __init__(self):
            super().__init__()
            self.always, self.sometimes, self.never = (nn.Parameter(torch.ones(40)) for _ in "123")

        def forward(self, uses):
            return self.always.sum() + (self.sometimes.sum() if uses else 0)

    model = fully_shard(Optional())
    model(world.rank == world.size - 1).backward()
    torch.testing.assert_close(model.sometimes.grad.full_tensor(), torch.ones(40) / world.size)
    assert model.never.grad is None


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("span", [1, 3])
def test_checkpointing_around_units(plan, reentrant, span):
    class Recomputing(Net):
        def run_layers(self, x):
            for first in range(0, len(self.layers), span):
                segment = nn.Sequential(*self.layers[first : first + span])
                x = checkpoint(segment, x, use_reentrant=reentrant)
            return x

    train_both(Recomputing(), plan)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_inside_units(plan, reentrant):
    class Recomputing(Block):
        def forward(self, x):
            return checkpoint(super().forward, x, use_reentrant=reentrant)

    train_both(Net(Recomputing), plan)


def test_checkpoint_wrappers():
    train_both(Net(lambda: checkpoint_wrapper(Block())))


@pytest.mark.parametrize("how", ["always", "set_requires_gradient_sync", "set_requires_all_reduce"])
@pytest.mark.parametrize("is_hybrid", [False, True])
def test_accumulation(world, how, is_hybrid):
    plain = Net()
    model = shard_layers(copy.deepcopy(plain), mesh=(world.size if is_hybrid else 1, -1))
    for step in range(2):
        for microbatch in range(3):
            if how != "always":
                getattr(model, how)(microbatch == 2)
            model(own(batch(microbatch))).backward()
            plain(batch(microbatch)).backward()
        assert_same_gradients(model, plain)
        for each in (model, plain):
            each.zero_grad(set_to_none=step == 0)


def test_gradients_that_the_script_changes():
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    for step in range(3):
        for each, tokens in ((model, own(batch(step))), (plain, batch(step))):
            each(tokens).backward()
            each.head.weight.grad = None
            each.head.bias.grad = each.head.bias.grad * 3
            each.embedding.weight.grad.mul_(0.5)
        assert_same_gradients(model, plain)


def test_several_forwards_and_backwards_of_one_graph(plan):
    plain = Net()
    model = copy.deepcopy(plain)
    plan(model)
    for each, take in ((model, own), (plain, lambda tokens: tokens)):
        loss = each(take(batch(0))) + each(take(batch(1)))
        with torch.no_grad():
            each(batch(2))
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(model, plain)


def test_the_gradient_of_an_input_alone_leaves_the_parameters_alone():
    plain, x = Block(), torch.randn(3, WIDTH, requires_grad=True)
    model = fully_shard(copy.deepcopy(plain))
    found, expected = (torch.autograd.grad(each(x).square().sum(), x) for each in (model, plain))
    torch.testing.assert_close(found, expected)
    assert_same_gradients(model, plain)


def test_derivatives_inside_forward():
    """As a model of forces takes them. Backward then goes through a backward."""

    class Differentiating(Block):
        def forward(self, x):
            (slope,) = torch.autograd.grad(super().forward(x).sum(), x, create_graph=True)
            return slope + torch.func.vmap(super().forward)(x)

    train_both(Net(Differentiating))


def test_the_divide_factor(world):
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    model.set_gradient_divide_factor(world.size / 4)
    model(own(batch(0))).backward()
    (4 * plain(batch(0))).backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision(world, dtype):
    plain = Net()
    policy = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
    model = shard_layers(copy.deepcopy(plain), mp_policy=policy)
    model(own(batch(0))).backward()
    expected = torch.zeros_like(plain.head.weight)
    for tokens in batch(0).chunk(world.size):
        narrow = copy.deepcopy(plain).to(dtype)
        narrow(tokens).backward()
        expected += narrow.head.weight.grad.float() / world.size
    torch.testing.assert_close(model.head.weight.grad.full_tensor(), expected)


def test_casts_inputs_and_outputs():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, output_dtype=torch.float64)
    assert fully_shard(Block(), mp_policy=policy)(torch.ones(WIDTH)).dtype == torch.float64


def test_autocast():
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    for each in (model, plain):
        with torch.autocast(torch.get_default_device().type, torch.bfloat16):
            loss = each(batch(0))
        loss.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("empties_each_module", [False, True])
def test_a_model_from_the_meta_device(empties_each_module):
    device = torch.get_default_device()
    with torch.device("meta"):
        model, plain = Net(), Net()
    shard_layers(model)
    for each in (model, plain):
        torch.manual_seed(1)
        for module in each.modules() if empties_each_module else [each]:
            module.to_empty(device=device, recurse=not empties_each_module)
        for module in each.modules():
            if isinstance(module, Block):
                nn.init.trunc_normal_(module.gain)
            elif hasattr(module, "reset_parameters"):
                module.reset_parameters()
    assert_same_parameters(model, plain, 0)
    assert mean_over_ranks(model(own(batch(0)))) == pytest.approx(plain(batch(0)).item(), abs=1e-4)


def test_a_meta_model_that_was_never_filled_gives_nan():
    with torch.device("meta"):
        model = Net()
    assert shard_layers(model)(batch(0)).isnan()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_sees_changed_weights_and_training_goes_on(plan, mode):
    plain = Net()
    model = copy.deepcopy(plain)
    plan(model)
    for _ in range(2):
        with mode():
            torch.testing.assert_close(model(batch(0)), plain(batch(0)))
            torch.testing.assert_close(model.head.weight.norm(), plain.head.weight.norm())
        with torch.no_grad():
            for parameter in (*model.parameters(), *plain.parameters()):
                parameter.mul_(0.9)
    for each in (model, plain):
        each(batch(0)).backward()
    assert_same_gradients(model, plain)


def test_outputs_that_are_views_inputs_or_dataclasses():
    @dataclasses.dataclass(frozen=True)
    class Result:
        hidden: torch.Tensor
        offset: torch.Tensor
        passed: torch.Tensor

    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(WIDTH, WIDTH)
            self.table = nn.Parameter(torch.randn(9, WIDTH))

        def forward(self, x, passed):
            return Result(self.linear(x + passed), self.table[:5], passed)

    class Outer(Net):
        def run_layers(self, x):
            passed, offsets = x * 2, []
            for layer in self.layers:
                result = layer(x, passed)
                x, passed = result.hidden.tanh_(), result.passed
                offsets.append(result.offset)
            return x + sum(offsets)

    train_both(Outer(Odd))


def test_recurrent_convolutional_attention_and_sparse_layers():
    class Mixed(Net):
        def __init__(self):
            super().__init__()
            self.embedding.sparse = True
            attention = nn.TransformerEncoderLayer(WIDTH, 2, 16, dropout=0, batch_first=True)
            convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(5, 5, 3, padding=1))
            recurrent = nn.LSTM(WIDTH, WIDTH, batch_first=True)
            self.layers = nn.ModuleList([recurrent, convolution, attention])

        def run_layers(self, x):
            return self.layers[2](self.layers[1](self.layers[0](x)[0]))

    train_both(Mixed(), optimizers=[partial(torch.optim.SGD, lr=0.1)] * 2)


def test_ignored_parameters_stay_whole():
    model = Net()
    fully_shard(model, ignored_params={model.head.bias})(batch(0)).backward()
    assert type(model.head.bias) is nn.Parameter
    assert type(model.head.bias.grad) is torch.Tensor


def test_another_method_than_forward():
    plain, x = Net(), torch.randn(2, WIDTH)
    model = fully_shard(copy.deepcopy(plain))
    meshard.torch.register_fsdp_forward_method(model, "run_layers")
    for each in (model, plain):
        each.run_layers(x).sum().backward()
    assert_same_gradients(model, plain)


def test_unshard_shows_copies_whose_changes_are_kept(refused):
    plain = Block()
    model = fully_shard(copy.deepcopy(plain))
    model.unshard(async_op=True).wait()
    assert model.up.weight.tolist() == plain.up.weight.tolist()
    with refused("outside a call of the module", "misuse"):
        model.up.weight.sum().backward()
    for each in (model, plain):
        each.up.weight.data[0] = 5
    model.reshard()
    assert isinstance(model.up.weight, meshard.torch.ShardedTensor)
    assert_same_parameters(model, plain, 0)


def test_unshard_inside_a_pass_changes_nothing():
    def shard(model):
        for layer in shard_layers(model).layers:
            layer.register_forward_pre_hook(lambda module, _: module.unshard())

    train_both(Net(), shard)


def test_a_moving_average_that_is_updated_in_forward():
    class Averaging(Net):
        def run_layers(self, x):
            x = self.layers[0](x)
            pairs = zip(self.layers[1].parameters(), self.layers[0].parameters(), strict=True)
            for average, online in pairs:
                average.data = 0.5 * average.data + 0.5 * online.data
            return self.layers[1](x)

    model = Averaging(layers=2)
    model.layers[1].requires_grad_(False)
    train_both(model)


def test_sees_a_load_after_a_backward_without_sync():
    plain, model = Net(), shard_layers(Net(), reshard_after_forward=False)
    model.set_requires_gradient_sync(False)
    model(batch(0)).backward()
    model.load_state_dict(plain.state_dict(), assign=True)
    torch.testing.assert_close(model(batch(0)), plain(batch(0)))


def test_freezing_for_a_moment_between_forward_and_backward():
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    for each in (model, plain):
        loss = each(batch(0))
        each.requires_grad_(False)
        each(batch(1))
        each.layers.requires_grad_(True)
        loss.backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_gradient_that_the_script_keeps_stays_as_it_was(is_fused):
    plain = Net()
    model, kept = shard_layers(copy.deepcopy(plain)), []
    for each in (model, plain):
        kind = meshard.torch.SGD if is_fused and each is model else torch.optim.SGD
        optimizer = kind(each.parameters(), lr=0.1)
        each(batch(0)).backward()
        each.head.bias.grad = each.head.bias.grad.detach()
        each(batch(1)).backward()
        kept.append(each.head.weight.grad.detach())
        optimizer.step()
        optimizer.zero_grad()
        each(batch(2)).backward()
    torch.testing.assert_close(kept[0].full_tensor(), kept[1])
    assert_same_parameters(model, plain)


def test_an_output_that_is_any_object():
    class Policy(Block):
        def forward(self, x):
            return torch.distributions.Normal(super().forward(x), self.gain.exp())

    plain = Policy()
    model = fully_shard(copy.deepcopy(plain))
    for each in (model, plain):
        each(torch.ones(WIDTH)).log_prob(torch.zeros(WIDTH)).sum().backward()
    assert_same_gradients(model, plain)


@pytest.mark.parametrize("when", ["before", "after"])
def test_compiled_layers(when):
    def shard(model):
        for layer in model.layers:
            if when == "before":
                layer.compile(backend="aot_eager")
        shard_layers(model)
        if when == "after":
            model.compile(backend="aot_eager")

    train_both(Net(), shard)


def test_goes_on_after_an_exception(plan):
    plain = Net()
    model = copy.deepcopy(plain)
    plan(model)
    for register in ("register_forward_hook", "register_full_backward_hook"):
        hook = getattr(model.layers[2].up, register)(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(batch(1)).backward()
        hook.remove()
        assert all(isinstance(each, meshard.torch.ShardedTensor) for each in model.parameters())
    for each in (model, plain):
        each(batch(0)).backward()
    assert_same_gradients(model, plain)


def test_a_dropped_model_is_freed():
    model = train_both(Net())
    reference = weakref.ref(model._meshard_unit.model)
    del model
    gc.collect()
    assert reference() is None


def test_ranks_that_run_different_layers_get_an_error(world, refused):
    if world.size == 1:
        pytest.skip("one rank cannot disagree")
    # The error fails the mesh's groups, so it has a mesh of its own.
    mesh = dist.DeviceMesh(torch.get_default_device().type, list(range(world.size))[::-1])
    model = shard_layers(Net(), mesh=mesh)
    with refused(r'disagree.*unit "layers\.[12]".*test_fully_shard\.py', "mismatch"):
        model.layers[1 + world.rank % 2](torch.ones(WIDTH)).cpu()


def test_refuses_a_weight_that_is_used_outside_its_module(refused):
    model = shard_layers(Net())
    with refused('uses the parameter "head.weight" outside a call of the module', "misuse"):
        (model(batch(0)) + model.head.weight.square().sum()).backward()
    model.reset_iter_state()


def test_refuses_a_weight_that_changes_in_forward(refused):
    with refused('"weight" was changed in place during a pass', "misuse"):
        fully_shard(nn.Embedding(4, 4, max_norm=0.1))(torch.tensor([1]))
    clamped = nn.Linear(2, 2)
    clamped.register_forward_hook(lambda module, *_: module.weight.data.clamp_(0, 0).sum())
    with refused('"weight" was changed in place during a pass', "misuse"):
        fully_shard(clamped)(torch.ones(2))


@pytest.mark.parametrize("saving", [contextlib.nullcontext, torch.autograd.graph.save_on_cpu])
def test_a_weight_that_autograd_needs_outside_its_pass_is_an_error(refused, saving):
    class Hiding(Block):
        def forward(self, x):
            self.hidden = self.up(x)
            return x

    model = shard_layers(Net(Hiding))
    with saving():
        loss = model(batch(0)) + model.layers[0].hidden.sum()
    with refused('reached "layers.0.up.weight" before any output of its module', "misuse"):
        loss.backward()


@pytest.mark.parametrize("has_run", [False, True])
def test_refuses_a_parameter_that_was_replaced(refused, has_run):
    model = shard_layers(Net())
    if has_run:
        model(batch(0))
    model.head.weight = model.embedding.weight
    with refused('"head.weight" was replaced after fully_shard', "misuse"):
        model(batch(0))


def test_refuses_a_parameter_that_was_added(refused):
    model = shard_layers(Net())
    model.adapter = nn.Linear(2, 2)
    with refused('"adapter.weight" was added after fully_shard', "misuse"):
        model(batch(0))


def test_other_refusals(refused):
    model = shard_layers(Net())
    with refused("fully_shard was called twice on a Net"):
        fully_shard(model)
    with refused("a ModuleList has no forward"):
        fully_shard(Net().layers)
    with refused("cannot be converted to torch.float16", "misuse"):
        model.half()
    with refused("cannot be copied or pickled", "misuse"):
        copy.deepcopy(model)
    with refused("has no shape yet"):
        fully_shard(nn.LazyLinear(3))
    with refused('"weight" is torch.float64, but meshard trains only f32'):
        fully_shard(nn.Linear(2, 2).double())
