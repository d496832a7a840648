#!/usr/bin/env python3
"""Trains a Hugging Face causal model on random tokens, for compare_llama.py, and prints each loss.

Only the import of `fully_shard` and the optimizer differ between the libraries.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch_ranks import join_ranks, leave_ranks
from transformers import AutoModelForCausalLM


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--fsdp", choices=["none", "torch", "meshard"], default="none")
    parser.add_argument("--optimizer", choices=["default", "fused", "meshard"], default="default")
    parser.add_argument("--keep-gathered", action="store_true")
    parser.add_argument("--rendezvous", type=Path, help="a new file")
    for name in ("--batch", "--seq", "--steps"):
        parser.add_argument(name, type=int, required=True)
    args = parser.parse_args()

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).train()
    rank, size = 0, 1
    if args.fsdp != "none":
        mesh = join_ranks(args.rendezvous)
        rank, size = dist.get_rank(), dist.get_world_size()
        if args.fsdp == "meshard":
            from meshard.torch import fully_shard
        else:
            from torch.distributed.fsdp import fully_shard  # type: ignore[no-redef]
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh, reshard_after_forward=not args.keep_gathered)
        fully_shard(model, mesh=mesh)
    if args.optimizer == "meshard":
        from meshard.torch import AdamW

        optimizer = AdamW(model.parameters(), lr=2e-5)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5, fused=args.optimizer == "fused")

    generator = torch.Generator().manual_seed(0)
    for step in range(args.steps):
        tokens = torch.randint(1000, (args.batch, args.seq), generator=generator).chunk(size)[rank]
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach()
        if size > 1:
            dist.all_reduce(total)
        if rank == 0:
            print(f"step {step} loss {total.item() / size:.6f}", flush=True)
    if dist.is_initialized():
        leave_ranks()


if __name__ == "__main__":
    main()
