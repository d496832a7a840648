#!/usr/bin/env python3
"""The peer of meshard-gpt2: the same training in transformers, with PyTorch FSDP2 on Gloo.

Start it with mpirun on one machine. It prints the same `step N loss X grad_norm Y` lines.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch_ranks import join_ranks, leave_ranks
from transformers import GPT2LMHeadModel


def parse_args() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", type=Path, required=True)
    parser.add_argument("--tokens", type=Path, required=True)
    for name in ("--steps", "--batch", "--seq"):
        parser.add_argument(name, type=int, required=True)
    for name in ("--lr", "--weight-decay", "--clip"):
        parser.add_argument(name, type=float, required=True)
    parser.add_argument("--rendezvous", type=Path, help="a new file; without it, no FSDP")
    parser.add_argument("--optimizer", choices=["default", "foreach", "fused"], default="default")
    return parser.parse_args()


def shard(model: GPT2LMHeadModel, rendezvous: Path) -> None:
    """Cut the model into meshard-gpt2's units: each block, and the rest."""
    mesh = join_ranks(rendezvous)
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)


def make_optimizer(model: torch.nn.Module, args: argparse.Namespace) -> torch.optim.AdamW:
    matrices = [param for param in model.parameters() if param.ndim == 2]
    others = [param for param in model.parameters() if param.ndim != 2]
    return torch.optim.AdamW(
        [{"params": matrices}, {"params": others, "weight_decay": 0.0}],
        lr=args.lr,
        weight_decay=args.weight_decay,
        foreach=True if args.optimizer == "foreach" else None,
        fused=True if args.optimizer == "fused" else None,
    )


def main() -> None:
    args = parse_args()
    torch.set_num_threads(1)
    model = GPT2LMHeadModel.from_pretrained(
        args.weights, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0, dtype=torch.float32
    )
    model.train()
    if args.rendezvous:
        shard(model, args.rendezvous)
    rank, size = (dist.get_rank(), dist.get_world_size()) if args.rendezvous else (0, 1)
    optimizer = make_optimizer(model, args)

    tokens = torch.from_numpy(np.fromfile(args.tokens, dtype="<u2").astype(np.int64))
    per_step = args.batch * args.seq
    own = per_step // size
    for step in range(args.steps):
        first = step % ((len(tokens) - 1) // per_step) * per_step + rank * own
        window = tokens[first : first + own + 1]
        logits = model(window[:-1].view(-1, args.seq), use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), window[1:])
        torch.autograd.backward(loss)
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.clip)
        optimizer.step()
        optimizer.zero_grad()

        total = loss.detach()
        if args.rendezvous:
            dist.all_reduce(total)
        if isinstance(norm, DTensor):
            norm = norm.full_tensor()
        if rank == 0:
            print(f"step {step + 1} loss {total / size:.6f} grad_norm {norm:.6f}", flush=True)
    if args.rendezvous:
        leave_ranks()


if __name__ == "__main__":
    main()
