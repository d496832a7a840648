"""Writes expected-muon.json beside this file, from torch.optim.Muon on one process."""

import json
import math
from pathlib import Path

import numpy as np
import torch
import transformers

FOLDER = Path(__file__).parent
STEPS, BATCH, SEQ, WARMUP = 12, 12, 16, 3
RATE, LEAST_RATE, DECAY = 3e-3, 3e-4, 0.1


def rate_at(step):
    if step <= WARMUP:
        return RATE * step / WARMUP
    done = (step - 1 - WARMUP) / (STEPS - WARMUP)
    return LEAST_RATE + (RATE - LEAST_RATE) * (1 + math.cos(math.pi * done)) / 2


def main():
    model = transformers.GPT2LMHeadModel.from_pretrained(FOLDER)
    tokens = torch.from_numpy(np.fromfile(FOLDER / "tokens.bin", "<u2").astype(np.int64))
    named = list(model.named_parameters())
    matrices = [p for name, p in named if p.ndim == 2 and ".h." in name]
    tables = [p for name, p in named if p.ndim == 2 and ".h." not in name]
    vectors = [p for _, p in named if p.ndim == 1]
    optimizers = [
        torch.optim.Muon(matrices, weight_decay=DECAY, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(
            [{"params": tables, "weight_decay": DECAY}, {"params": vectors, "weight_decay": 0}]
        ),
    ]
    losses = []
    for step in range(1, STEPS + 1):
        run = tokens[(step - 1) * BATCH * SEQ : step * BATCH * SEQ + 1]
        logits = model(run[:-1].view(BATCH, SEQ)).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), run[1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate_at(step)
            optimizer.step()
            optimizer.zero_grad()
        losses.append(loss.item())
    made_with = f"torch {torch.__version__.split('+')[0]}, transformers {transformers.__version__}"
    text = json.dumps({"made_with": made_with, "losses": losses}, indent=1)
    (FOLDER / "expected-muon.json").write_text(text + "\n")


main()
