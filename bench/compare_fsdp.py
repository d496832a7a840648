#!/usr/bin/env python3
"""Time meshard-gpt2 beside PyTorch FSDP2 on Gloo, and check both against plain transformers.

Needs Open MPI, and: pip install -r bench/requirements.txt
Prepare the folder with examples/gpt2/fetch.py.
"""

import argparse
import sys
from pathlib import Path

from peers import KEEP_HEAP, ROOT
from training_runs import CHECKED_STEPS, Contender, measure, report, train

PEER = [sys.executable, str(ROOT / "bench" / "torch_gpt2.py")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a model and tokens.bin, from fetch.py")
    parser.add_argument("--trainer", type=Path, default=ROOT / "build" / "bin" / "meshard-gpt2")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--seq", type=int, default=64)
    parser.add_argument("--steps", type=int, default=8, help="in each run")
    parser.add_argument("--rounds", type=int, default=2, help="timed runs of each, taken in turn")
    args = parser.parse_args()
    if args.steps < CHECKED_STEPS or args.rounds < 1:
        parser.error(f"--steps must be at least {CHECKED_STEPS}, and --rounds at least 1")

    job = ["--weights", str(args.folder), "--tokens", str(args.folder / "tokens.bin")]
    job += ["--batch", str(args.batch), "--seq", str(args.seq)]
    job += ["--lr", "5e-5", "--weight-decay", "0.1", "--clip", "1"]
    reference = train([*PEER, *job, "--steps", str(CHECKED_STEPS)], {})
    print("transformers on one process:", *(f"{loss:.6f}" for loss in reference.losses), flush=True)

    job += ["--steps", str(args.steps)]
    fused = [*PEER, *job, "--optimizer", "fused"]
    ours = Contender("meshard", [str(args.trainer), *job], is_peer=False)
    peers = [
        Contender("FSDP2, defaults", [*PEER, *job]),
        Contender("FSDP2, fused AdamW", fused),
        Contender("FSDP2, fused AdamW, heap kept", fused, KEEP_HEAP),
    ]
    launch = ["mpirun", "-np", str(args.ranks)]
    for memory in [False] * args.rounds + [True]:
        for contender in [ours, *peers]:
            measure(contender, launch, reference, memory=memory)
    report(ours, peers)


if __name__ == "__main__":
    main()
