"""Saving and loading models, optimizers and what goes with them."""

from functools import partial

import meshard
import meshard.torch
import pytest
import torch
import torch.distributed.checkpoint as dcp
from meshard.torch import StateDict
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_state_dict,
    set_model_state_dict,
    set_state_dict,
)
from training import WIDTH, Block, Net, assert_same_parameters, batch, own, shard_layers, whole


class Counting(Block):
    """It has extra state, and a buffer that differs between ranks."""

    def __init__(self):
        super().__init__()
        self.calls = 0
        self.register_buffer("mean", torch.zeros(2, WIDTH).T)

    def forward(self, x):
        self.calls += 1
        self.mean += x.detach().mean()
        return super().forward(x) * (1 + 0.1 * self.calls)

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


class Run:
    def __init__(self, make_optimizer, block=Counting, **options):
        self.model = Net(block)
        self.model.head.weight = self.model.embedding.weight
        self.model.unused = nn.Parameter(torch.ones(3))
        shard_layers(self.model, **options)
        self.optimizer = make_optimizer(self.model.parameters(), lr=0.01)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.state = StateDict(self.model, optimizer=self.optimizer, schedule=self.schedule)

    def train(self, steps):
        for step in steps:
            self.model(own(batch(step))).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()

    def assert_same(self, other):
        for first, second in zip(self.model.parameters(), other.model.parameters(), strict=True):
            torch.testing.assert_close(whole(first), whole(second), atol=2e-5, rtol=0)


FUSED, PLAIN = (partial(source.AdamW, eps=1e-4) for source in (meshard.torch, torch.optim))


@pytest.mark.parametrize(
    ("saver", "loader"),
    [
        (FUSED, FUSED),
        (PLAIN, PLAIN),
        (FUSED, PLAIN),
        (PLAIN, FUSED),
        (partial(meshard.torch.SGD, momentum=0.9),) * 2,
        (partial(torch.optim.SGD, momentum=0.9),) * 2,
        (partial(torch.optim.Adafactor, eps=(1e-4, 1e-3)),) * 2,
    ],
)
def test_resumes_on_another_mesh(world, folder, saver, loader):
    first, second = Run(saver), Run(loader, mesh=(world.size, 1))
    first.train(range(2))
    series = meshard.Series(folder)
    series.save_async(first.state, 2)
    expected_mean = first.model.layers[1].mean.contiguous().cpu().clone()
    world.broadcast(expected_mean, root=0)
    first.train(range(2, 4))

    assert series.resume(second.state) == 2
    assert torch.equal(second.model.layers[1].mean.cpu(), expected_mean)
    second.train(range(2, 4))
    second.assert_same(first)


@pytest.mark.parametrize("kind", [FUSED, PLAIN])
def test_rolls_back_a_run_that_is_under_way(folder, kind):
    run, fresh = Run(kind), Run(kind)
    meshard.save(fresh.state, folder / "start")
    run.train(range(2))
    run.model(batch(0))
    meshard.load(run.state, folder / "start")
    for each in (run, fresh):
        each.train(range(2))
    run.assert_same(fresh)


@pytest.mark.parametrize("through_files", [False, True])
@pytest.mark.parametrize("kind", [FUSED, meshard.torch.SGD])
def test_a_fused_optimizer_resumes_exactly_after_unfreezing(folder, kind, through_files):
    def make():
        model = Net().bfloat16()
        model.head.requires_grad_(False)
        return shard_layers(model), kind(model.parameters(), lr=0.01)

    def step(model, optimizer):
        model.requires_grad_(True)(own(batch(0))).backward()
        optimizer.step()

    first, second = make(), make()
    step(*first)
    if through_files:
        meshard.save(StateDict(first[0], optimizer=first[1]), folder / "a")
        meshard.load(StateDict(second[0], optimizer=second[1]), folder / "a")
    else:
        for saved, loaded in zip(first, second, strict=True):
            loaded.load_state_dict(saved.state_dict())
    step(*first)
    step(*second)
    assert all(map(torch.equal, first[0].parameters(), second[0].parameters()))


@pytest.mark.parametrize("cpu_offload", [False, True])
def test_pytorchs_full_state_dicts(world, cpu_offload):
    plain = Net()
    model = shard_layers(Net())
    options = StateDictOptions(full_state_dict=True, cpu_offload=cpu_offload)
    set_model_state_dict(model, plain.state_dict(), options=options)
    found = get_model_state_dict(model, options=options)
    if world.rank == 0 or not cpu_offload:
        assert {type(tensor) for tensor in found.values()} == {torch.Tensor}
        torch.testing.assert_close(found, dict(plain.state_dict()), check_device=False)


def test_wrappers_leave_no_trace_in_the_names(folder):
    wrapped, bare = Run(FUSED, lambda: checkpoint_wrapper(Counting())), Run(FUSED)
    wrapped.train(range(1))
    meshard.save(wrapped.state, folder / "a")
    meshard.load(bare.state, folder / "a")
    bare.assert_same(wrapped)
    assert bare.model.layers[4].calls == wrapped.model.layers[4].calls


def test_one_rank_loads_into_a_plain_model(world, folder):
    run, plain = Run(FUSED), Net(Counting)
    plain.unused = nn.Parameter(torch.zeros(3))
    plain.head.weight = plain.embedding.weight
    run.train(range(1))
    meshard.save(run.state, folder / "a")
    meshard.load(StateDict(plain, group=world.split(world.rank)), folder / "a")
    assert_same_parameters(run.model, plain, 0)
    assert plain.layers[0].calls == 1


class Position:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_each_rank_gets_its_own_object_back(world, folder):
    model, position = nn.Linear(2, 2), Position(world.rank)
    meshard.save(StateDict(model, loader=position), folder / "a")
    position.value = None
    meshard.load(StateDict(model, loader=position), folder / "a")
    assert position.value == world.rank
    if world.size > 1:
        with pytest.raises(meshard.Error, match='saved "loader" had different states'):
            meshard.load(
                StateDict(model, loader=position, group=world.split(world.rank)), folder / "a"
            )


def test_state_that_could_not_be_loaded_is_not_saved(folder):
    with pytest.raises(meshard.Error, match="allow its classes with torch"):
        meshard.save(StateDict(nn.Linear(2, 2), loader=Position(Position(1))), folder / "a")


def test_a_series_passes_over_weights_that_are_not_finite(folder):
    run, series = Run(FUSED), meshard.Series(folder, keep=1)
    series.save(run.state, 1)
    run.model.head.bias.data.fill_(float("nan"))
    series.save(run.state, 2)
    assert series.resume(run.state) == 1


def test_loads_a_whole_state_dict():
    plain = Net()
    model = shard_layers(Net())
    model.load_state_dict(plain.state_dict())
    assert_same_parameters(model, plain, 0)


@pytest.mark.parametrize("in_background", [False, True])
def test_pytorchs_own_checkpoints(world, folder, in_background):
    def state_of(run):
        return dict(zip(("model", "optim"), get_state_dict(run.model, run.optimizer), strict=True))

    first, second = Run(PLAIN, Block), Run(PLAIN, Block, mesh=(world.size, 1))
    for run in (first, second):
        run.model.unused.requires_grad_(False).data.fill_(1)
    first.train(range(1))
    second.schedule.step()
    if in_background:
        dcp.async_save(state_of(first), checkpoint_id=folder).result()
    else:
        dcp.save(state_of(first), checkpoint_id=folder)
    state = state_of(second)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        second.model,
        second.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optim"],
    )
    for run in (first, second):
        run.train(range(1, 2))
    second.assert_same(first)
