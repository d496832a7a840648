#!/usr/bin/env python3
"""Fine-tune a Hugging Face causal model on a text file, with FSDP.

    mpirun -np 2 python train.py story.txt --out tuned

Run it again, on any number of ranks, and it resumes from its last checkpoint. The result is the
folder tuned/model, which transformers opens.
"""

import argparse
import time
from pathlib import Path

import meshard
import meshard.torch
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("text", type=Path, help="a file in UTF-8")
parser.add_argument("--out", type=Path, required=True, help="for checkpoints and the result")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--batch", type=int, default=6, help="sequences a step, of all ranks together")
parser.add_argument("--seq", type=int, default=64, help="tokens a sequence")
parser.add_argument("--lr", type=float, default=5e-5)
parser.add_argument("--save-every", type=int, default=100, help="steps")
parser.add_argument("--bf16", action="store_true", help="compute in bf16, and keep f32 weights")
args = parser.parse_args()

world = meshard.torch.context().world
if min(args.steps, args.save_every, args.seq - 1) < 1 or args.batch < world.size:
    parser.error(f"it needs a step, 2 tokens a sequence, and a batch of at least {world.size}")
folder = args.model
if not Path(folder).is_dir():
    folder = snapshot_download(args.model, allow_patterns=["*.json", "*.txt", "*.safetensors"])
tokenizer = AutoTokenizer.from_pretrained(folder)
try:
    text = args.text.read_text(encoding="utf-8-sig")
except (OSError, UnicodeError) as error:
    parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
if len(tokens) < args.seq or "\0" in text:
    parser.error(f"{args.text} must be UTF-8 text of at least {args.seq} tokens")

# No rank ever holds the whole model: it is made without weights, and each rank loads its pieces.
with meshard.torch.meta_parameters():
    config = AutoConfig.from_pretrained(folder)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
policy = meshard.torch.MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.bf16 else None)
layers = [each for each in model.modules() if type(each).__name__ in model._no_split_modules]
for module in [*reversed(layers), model]:
    meshard.torch.fully_shard(module, mp_policy=policy)
optimizer = meshard.torch.AdamW(model.parameters(), weight_decay=0.0)

state = meshard.torch.StateDict(model, optimizer=optimizer)
series = meshard.Series(args.out / "checkpoints", keep=2)
done = series.resume(state)
if done is None:
    meshard.torch.load_pretrained(model, folder)
elif world.rank == 0:
    print(f"resuming after step {done}")
optimizer.param_groups[0]["lr"] = args.lr

preemption = meshard.Preemption(world)
for step in range((done or 0) + 1, args.steps + 1):
    started = time.perf_counter()
    # The batch depends only on the step, so the run is the same on any number of ranks.
    generator = torch.Generator().manual_seed(step)
    starts = torch.randint(len(tokens) - args.seq + 1, (args.batch,), generator=generator)
    own = tokens[starts.tensor_split(world.size)[world.rank][:, None] + torch.arange(args.seq)]
    # meshard averages the ranks' gradients, so a rank with more sequences must weigh more.
    loss = (
        model(input_ids=own, labels=own, use_cache=False).loss * len(own) * world.size / args.batch
    )
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()

    mean = loss.detach().cpu()
    world.all_reduce(mean, op="avg")
    if world.rank == 0:
        speed = args.batch * args.seq / (time.perf_counter() - started)
        print(
            f"step {step} loss {mean:.6f} of {args.steps} steps, {speed:.0f} tokens/s", flush=True
        )
    must_stop = preemption.should_stop()
    if must_stop or step % args.save_every == 0 or step == args.steps:
        series.save_async(state, step)
    if must_stop:
        break
else:
    meshard.torch.save_pretrained(model, args.out / "model", tokenizer=tokenizer)
    if world.rank == 0:
        print(f"the model is in {args.out / 'model'}")
