"""Models for the tests, and their training beside one plain PyTorch process."""

import copy

import meshard.torch
import torch
import torch.distributed as dist
from meshard.torch import fully_shard
from torch import nn

VOCABULARY, WIDTH = 67, 12
# Each rank takes its share of the batch, on 1, 2, 3, 4 or 6 ranks.
BATCH = 12


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 31)
        self.down = nn.Linear(31, WIDTH, bias=False)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return x + self.gain * self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    def __init__(self, block=Block, layers=5):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.layers = nn.ModuleList(block() for _ in range(layers))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def run_layers(self, x):
        for layer in self.layers:
            x = layer(x)
        return x

    def forward(self, tokens):
        logits = self.head(self.run_layers(self.embedding(tokens)))
        return nn.functional.cross_entropy(
            logits.float().flatten(0, 1), tokens.roll(1, 1).flatten()
        )


def shard_layers(model, **options):
    for layer in model.layers:
        fully_shard(layer, **options)
    return fully_shard(model, **options)


def batch(step, vocabulary=VOCABULARY):
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(vocabulary, (BATCH, 5), generator=generator, device="cpu")
    return tokens.to(torch.get_default_device())


def own(tokens):
    return tokens.chunk(dist.get_world_size())[dist.get_rank()]


def mean_over_ranks(loss):
    total = loss.detach().clone().cpu()
    meshard.torch.context().world.all_reduce(total, op="avg")
    return total.item()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, meshard.torch.ShardedTensor) else tensor


def assert_same_parameters(model, plain, tolerance=1e-5):
    for (name, parameter), expected in zip(
        model.named_parameters(), plain.parameters(), strict=True
    ):
        torch.testing.assert_close(
            whole(parameter).to(expected.device),
            expected,
            atol=tolerance,
            rtol=tolerance,
            msg=lambda text, name=name: f"{name}: {text}",
        )


def assert_same_gradients(model, plain, tolerance=1e-5):
    for (name, parameter), other in zip(model.named_parameters(), plain.parameters(), strict=True):
        assert (parameter.grad is None) == (other.grad is None), name
        if other.grad is not None:
            found = whole(parameter.grad).to(other.device)
            torch.testing.assert_close(found, other.grad.to_dense(), atol=tolerance, rtol=tolerance)


def momentum_sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.9, weight_decay=0.1)


def train_both(plain, shard=shard_layers, optimizers=(momentum_sgd, momentum_sgd), steps=3):
    """Trains a sharded copy beside the plain model, and checks each loss and gradient."""
    model = copy.deepcopy(plain)
    shard(model)
    optimizer, plain_optimizer = (
        optimizers[0](model.parameters()),
        optimizers[1](plain.parameters()),
    )
    for step in range(steps):
        loss, expected = model(own(batch(step))), plain(batch(step))
        loss.backward()
        expected.backward()
        assert abs(mean_over_ranks(loss) - expected.item()) < 1e-4
        assert_same_gradients(model, plain, 1e-4)
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad()
    assert_same_parameters(model, plain, 1e-4)
    return model
