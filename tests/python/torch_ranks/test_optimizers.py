"""torch.optim and the fused optimizers on a sharded model."""

import copy
from functools import partial

import meshard.torch
import pytest
import torch
from torch.optim.lr_scheduler import OneCycleLR
from training import (
    Net,
    assert_same_gradients,
    assert_same_parameters,
    batch,
    own,
    shard_layers,
    train_both,
)

# Adam magnifies the rounding of gradients that are nearly zero, unless eps hides those.
ADAM = {"lr": 0.01, "eps": 1e-4}
NESTEROV = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}


@pytest.mark.parametrize(
    "make",
    [
        partial(torch.optim.AdamW, **ADAM, foreach=False, amsgrad=True),
        partial(torch.optim.AdamW, **ADAM, foreach=True),
        partial(torch.optim.AdamW, **ADAM, fused=True),
        partial(torch.optim.SGD, **NESTEROV, foreach=True),
        partial(torch.optim.Adagrad, **ADAM),
        partial(torch.optim.RMSprop, **ADAM),
        partial(torch.optim.Adafactor, eps=(1e-4, 1e-3)),
    ],
    ids=lambda make: f"{make.func.__name__}-{'-'.join(make.keywords)}",
)
def test_torch_optimizers(make):
    train_both(Net(), optimizers=(make, make))


@pytest.mark.parametrize(("name", "options"), [("AdamW", ADAM), ("SGD", NESTEROV)])
def test_fused_optimizers(name, options):
    model = Net()
    model.layers[1].requires_grad_(False)
    model.unused = torch.nn.Parameter(torch.ones(7))
    makers = [partial(getattr(source, name), **options) for source in (meshard.torch, torch.optim)]
    train_both(model, optimizers=makers)


@pytest.mark.parametrize("source", [meshard.torch, torch.optim])
def test_muon(source):
    """PyTorch iterates in bf16, so only the update's direction and size can be compared."""
    plain = Net()
    model, before = shard_layers(copy.deepcopy(plain)), plain.head.weight.detach().clone()
    for each, kind in ((model, source.Muon), (plain, torch.optim.Muon)):
        optimizer = kind([p for p in each.parameters() if p.dim() == 2], lr=0.1)
        each(batch(0)).backward()
        optimizer.step()
    expected = plain.head.weight - before
    assert (model.head.weight.full_tensor() - before - expected).norm() < 0.05 * expected.norm()


def test_groups_schedules_clipping_and_a_cleared_gradient():
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    norms = []
    for each, kind, take in ((model, meshard.torch.AdamW, own), (plain, torch.optim.AdamW, None)):
        matrices, others = ([p for p in each.parameters() if (p.dim() > 1) == m] for m in (1, 0))
        optimizer = kind([{"params": matrices}, {"params": others, "weight_decay": 0}], **ADAM)
        schedule = OneCycleLR(optimizer, 0.02, total_steps=5)
        for step in range(4):
            each(take(batch(step)) if take else batch(step)).backward()
            each.head.weight.grad = None
            each.head.bias.grad = each.head.bias.grad * 2
            norms.append(torch.nn.utils.clip_grad_norm_(each.parameters(), 0.1).item())
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
    assert norms[:4] == pytest.approx(norms[4:], rel=1e-4)
    assert_same_parameters(model, plain, 1e-4)


@pytest.mark.parametrize("order", [1, 2, float("inf")])
@pytest.mark.parametrize("foreach", [False, True])
def test_clipping_measures_whole_gradients(order, foreach):
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    norms = []
    for each in (model, plain):
        each(batch(0)).backward()
        norms.append(
            torch.nn.utils.clip_grad_norm_(each.parameters(), 0.01, order, foreach=foreach)
        )
    torch.testing.assert_close(*norms)
    assert_same_gradients(model, plain)


def test_a_gradient_that_is_not_finite_changes_nothing(world, refused):
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    optimizer = meshard.torch.SGD(model.parameters(), lr=0.1)
    (model(batch(0)) * (float("nan") if world.rank == 0 else 1)).backward()
    with refused("is not finite", "not_finite"):
        optimizer.step()
        model.head.bias.full_tensor()
    assert_same_parameters(model, plain, 0)
    optimizer.zero_grad()
    for each, stepper in ((model, optimizer), (plain, torch.optim.SGD(plain.parameters(), 0.1))):
        each(batch(0)).backward()
        stepper.step()
    assert_same_parameters(model, plain)


def test_all_ranks_of_a_grad_scaler_skip_together():
    plain = Net()
    model = shard_layers(copy.deepcopy(plain))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scaler = torch.amp.GradScaler(torch.get_default_device().type, init_scale=8)
    scaler.scale(model(batch(0))).backward()
    model.head.bias.grad[3] = float("inf")
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 4
    assert_same_parameters(model, plain, 0)


@pytest.mark.parametrize("saver", [meshard.torch.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("loader", [meshard.torch.AdamW, torch.optim.AdamW])
def test_an_optimizer_loads_a_state_dict(saver, loader):
    def step(model, optimizer):
        model(own(batch(0))).backward()
        optimizer.step()
        optimizer.zero_grad()

    first, second = shard_layers(Net()), shard_layers(Net())
    optimizers = saver(first.parameters(), **ADAM), loader(second.parameters())
    step(first, optimizers[0])
    second.load_state_dict(first.state_dict())
    optimizers[1].load_state_dict(copy.deepcopy(optimizers[0].state_dict()))
    step(first, optimizers[0])
    step(second, optimizers[1])
    torch.testing.assert_close(second.head.weight.full_tensor(), first.head.weight.full_tensor())


def test_refusals(refused):
    model = Net()
    with refused("is not sharded; make the optimizer after fully_shard"):
        meshard.torch.AdamW(model.parameters())
    optimizer = meshard.torch.AdamW(shard_layers(model).parameters())
    model.set_requires_gradient_sync(False)
    model(batch(0)).backward()
    with refused(r"call set_requires_gradient_sync\(True\)", "misuse"):
        optimizer.step()
