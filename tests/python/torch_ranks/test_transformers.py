"""Real architectures against one plain process, and Hugging Face folders.

TEST_MODEL names a pretrained model to test as well, which is downloaded.
"""

import copy
import os

import meshard.torch
import pytest
import torch
from meshard.torch import fully_shard
from training import assert_same_parameters, batch, mean_over_ranks, own

transformers = pytest.importorskip("transformers")
Auto = transformers.AutoModelForCausalLM

SIZES = {
    "vocab_size": 96,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
CONFIGS = {
    "llama": transformers.LlamaConfig(**SIZES, tie_word_embeddings=True),
    "experts": transformers.MixtralConfig(**SIZES, num_local_experts=16, num_experts_per_tok=2),
}


def shard(model, experts=False):
    for layer in model.model.layers:
        if experts:
            fully_shard(layer.mlp.experts)
        fully_shard(layer)
    return fully_shard(model)


def losses_of(model, optimizer, take):
    losses = []
    for step in range(5):
        tokens = take(batch(step % 2, 96))
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return losses


def assert_trains_as(model, make_plain, kind, world, lr=1e-3):
    """Only rank 0 trains the plain model, which saves memory."""
    found = [mean_over_ranks(loss) for loss in losses_of(model, kind(model.parameters(), lr), own)]
    if world.rank == 0:
        plain = make_plain()
        optimizer = torch.optim.AdamW(plain.parameters(), lr)
        expected = [loss.item() for loss in losses_of(plain, optimizer, lambda tokens: tokens)]
        print("largest difference:", max(abs(a - b) for a, b in zip(found, expected, strict=True)))
        assert found == pytest.approx(expected, abs=1e-4)
        assert expected[4] < expected[0] - 0.1


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("kind", [meshard.torch.AdamW, torch.optim.AdamW])
@pytest.mark.parametrize("recomputes", [False, True])
def test_random_models(world, name, kind, recomputes):
    plain = Auto.from_config(CONFIGS[name])
    model = shard(copy.deepcopy(plain), experts=name == "experts" and recomputes)
    if recomputes:
        model.gradient_checkpointing_enable()
    assert_trains_as(model, lambda: plain, kind, world)


@pytest.mark.skipif("TEST_MODEL" not in os.environ, reason="TEST_MODEL is not set")
def test_a_pretrained_model(world):
    from huggingface_hub import snapshot_download

    folder = snapshot_download(os.environ["TEST_MODEL"], allow_patterns=["*.json", "*.safetensors"])
    with meshard.torch.meta_parameters():
        model = Auto.from_config(transformers.AutoConfig.from_pretrained(folder), dtype="float32")
    meshard.torch.load_pretrained(shard(model), folder)

    def make_plain():
        return Auto.from_pretrained(folder, dtype="float32").train()

    assert_trains_as(model, make_plain, meshard.torch.AdamW, world, lr=2e-5)


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_folders_in_both_directions(world, folder, name, dtype):
    plain = Auto.from_config(CONFIGS[name])
    if world.rank == 0:
        plain.save_pretrained(folder / "theirs")
    world.barrier()
    with meshard.torch.meta_parameters():
        model = Auto.from_config(CONFIGS[name])
    meshard.torch.load_pretrained(shard(model), folder / "theirs")
    assert_same_parameters(model, plain, 0)

    meshard.torch.save_pretrained(model, folder / "ours", dtype=dtype)
    opened, report = Auto.from_pretrained(folder / "ours", output_loading_info=True)
    assert not any(report.values())
    assert opened.config.architectures == [type(plain).__name__]
    assert_same_parameters(opened, plain.to(dtype), 0)


def test_a_base_models_files_and_generation(data):
    folder = data / "tiny-gpt2"
    plain = Auto.from_pretrained(folder).to(torch.get_default_device())
    model = Auto.from_config(plain.config).eval()
    for module in (*model.transformer.h, model):
        fully_shard(module)
    meshard.torch.load_pretrained(model, folder)
    options = {"input_ids": batch(0)[:2], "min_new_tokens": 4, "max_new_tokens": 4}
    assert torch.equal(model.generate(**options), plain.generate(**options))


def test_transformers_own_save_is_refused(folder, refused):
    with refused("has only a piece of it", "misuse"):
        shard(Auto.from_config(CONFIGS["llama"])).save_pretrained(folder)
