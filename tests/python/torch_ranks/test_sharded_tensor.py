"""Operations on a sharded parameter give what they give on the whole."""

import copy
import pickle

import pytest
import torch
from meshard.torch import ShardedTensor, fully_shard
from torch import nn
from training import whole

OTHER = torch.arange(143.0).reshape(13, 11)

RESULTS = {
    "arithmetic": lambda t, b: (t * 2 - OTHER.to(t.device)).abs().sqrt(),
    "a row broadcasts": lambda t, b: t + OTHER[0].to(t.device),
    "it broadcasts itself": lambda t, b: t * torch.ones(2, 1, 1),
    "another sharding": lambda t, b: t * b[:, None],
    "comparison": lambda t, b: (t > 0).sum(),
    "conversion": lambda t, b: t.to("cpu", torch.float64),
    "norms": lambda t, b: torch.stack([t.norm(), t.norm(1), t.norm(0), t.norm(dim=0)[2]]),
    "statistics": lambda t, b: torch.stack([t.sum(), t.mean(), t.max(), t.std()]),
    "product": lambda t, b: t.T @ t,
    "slices": lambda t, b: torch.cat([t[3, 1:4], t.flatten()[::20], t.chunk(2)[1][0]]),
    "item": lambda t, b: torch.tensor(t[2, 3].item()),
    "equal": lambda t, b: torch.tensor([torch.equal(t, t + 0), torch.equal(t, t.clamp(max=0.28))]),
    "copy": lambda t, b: copy.deepcopy(t),
    "into a plain tensor": lambda t, b: torch.zeros(13, 11).add_(t).copy_(t),
}

CHANGES = {
    "scale": lambda t: t.mul_(3).add_(OTHER.to(t.device)),
    "data": lambda t: t.data.normal_(),
    "assigned data": lambda t: setattr(t, "data", OTHER.to(t.device)),
    "a row": lambda t: t[4].zero_(),
    "an index": lambda t: t.__setitem__((slice(None), [1, 5]), 7),
    "a mask": lambda t: t.__setitem__(t > 0, 0),
    "a transposed view": lambda t: t.T.copy_(OTHER.T),
    "out": lambda t: torch.add(t, 1, out=t),
    "orthogonal": nn.init.orthogonal_,
    "orthogonal, wide": lambda t: nn.init.orthogonal_(t.T),
    "lists": lambda t: torch._foreach_add_([t, t], [t * 2, (t + 1).T.T]),
    "truncated normal": nn.init.trunc_normal_,
    "eye": nn.init.eye_,
}


@pytest.fixture
def modules():
    plain = nn.Linear(11, 13)
    return fully_shard(copy.deepcopy(plain)), plain


@pytest.mark.parametrize("name", RESULTS)
def test_results(modules, name):
    with torch.no_grad():
        found, expected = (RESULTS[name](each.weight, each.bias) for each in modules)
    torch.testing.assert_close(whole(found), expected.detach())


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("has_run", [False, True])
def test_changes(modules, name, has_run):
    x = torch.ones(11)
    for each in modules:
        if has_run:
            each(x)
        torch.manual_seed(1)
        with torch.no_grad():
            CHANGES[name](each.weight)
    torch.testing.assert_close(modules[0].weight.full_tensor(), modules[1].weight.detach())
    torch.testing.assert_close(modules[0](x), modules[1](x))


def test_element_wise_operations_and_printing_need_no_other_rank(modules, world):
    if world.rank == 0:
        result = torch.zeros_like(modules[0].weight).lerp_(modules[0].weight.detach(), 0.5).clone()
        assert isinstance(result, ShardedTensor)
        assert "shape=(13, 11)" in repr(result)


@pytest.mark.parametrize("use", [pickle.dumps, lambda t: t.numpy(), lambda t: t.tolist()])
def test_a_piece_is_never_taken_for_the_whole(modules, refused, use):
    with refused("since this rank has only a piece of it; call its full_tensor", "misuse"):
        use(modules[0].state_dict()["weight"])


def test_a_collective_refuses_it(modules, world, refused):
    with refused("ShardedTensor, which has no memory.*to_local"):
        world.all_reduce(modules[0].weight)
