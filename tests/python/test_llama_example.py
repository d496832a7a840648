"""examples/llama on a small random model. It runs on GPUs where there are any."""

import re
import signal
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama" / "train.py"
TEXT = "the quick brown fox jumps over the lazy dog\n" * 20


@pytest.fixture
def model(tmp_path):
    folder, words = tmp_path / "random", ["?", *dict.fromkeys(TEXT.split())]
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(words)}, "?")
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=3,
        num_attention_heads=4,
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


@pytest.fixture
def train(start, model, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(TEXT)

    def run(ranks, out, steps, *options):
        arguments = [text, "--model", model, "--out", tmp_path / out, "--steps", steps, *options]
        return start(
            EXAMPLE, ranks=ranks, arguments=[*arguments, "--batch=5", "--seq=8", "--lr=0.01"]
        )

    return run


def losses_in(output):
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)", output, re.MULTILINE)]


def test_resumes_on_other_ranks_and_transformers_opens_the_result(train, tmp_path):
    expected = losses_in(train(1, "whole", 12).succeed())
    first, second = train(2, "parts", 5).succeed(), train(3, "parts", 12).succeed()
    assert "resuming after step 5" in second
    assert losses_in(first + second) == pytest.approx(expected, abs=1e-4)

    result = tmp_path / "parts" / "model"
    tokens = transformers.AutoTokenizer.from_pretrained(result)(
        TEXT[:39], return_tensors="pt"
    ).input_ids
    tuned = transformers.AutoModelForCausalLM.from_pretrained(result)
    assert tuned(tokens, labels=tokens).loss < expected[0] / 2


def test_saves_when_it_is_preempted(train, tmp_path):
    job = train(2, "out", 10**6, "--bf16")
    job.read_until("step 3 ")
    job.process.send_signal(signal.SIGUSR1)
    steps = len(losses_in(job.succeed()))
    assert (tmp_path / "out" / "checkpoints" / f"step-{steps}").is_dir()


def test_refuses_a_text_that_is_not_utf8(train, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, encoding="utf-16")
    assert "text.txt as UTF-8 text" in train(1, "out", 1).fail()
