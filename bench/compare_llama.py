#!/usr/bin/env python3
"""Time a PyTorch model's step under meshard's fully_shard and under FSDP2 on Gloo.

Needs Open MPI, and: pip install . -r bench/requirements.txt
"""

import argparse
import sys

from peers import KEEP_HEAP, ROOT
from training_runs import CHECKED_STEPS, Contender, measure, report, train


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--batch", type=int, default=2, help="of all ranks together")
    parser.add_argument("--seq", type=int, default=64)
    parser.add_argument("--steps", type=int, default=8, help="in each run")
    parser.add_argument("--rounds", type=int, default=2, help="timed runs of each, taken in turn")
    args = parser.parse_args()
    if args.steps < CHECKED_STEPS or args.rounds < 1 or args.batch % args.ranks != 0:
        parser.error(f"it needs {CHECKED_STEPS} steps, a round, and a batch that the ranks divide")

    job = [sys.executable, str(ROOT / "bench" / "torch_llama.py"), args.model]
    job += ["--batch", str(args.batch), "--seq", str(args.seq)]
    reference = train([*job, "--steps", str(CHECKED_STEPS)], {})
    print("PyTorch on one process:", *(f"{loss:.6f}" for loss in reference.losses), flush=True)

    job += ["--steps", str(args.steps)]
    meshard, fsdp2 = [*job, "--fsdp", "meshard"], [*job, "--fsdp", "torch"]
    fused = [*fsdp2, "--optimizer", "fused"]
    ours = Contender("meshard, its AdamW", [*meshard, "--optimizer", "meshard"])
    others = [
        Contender("meshard, PyTorch's fused AdamW", [*meshard, "--optimizer", "fused"]),
        Contender("FSDP2, defaults", fsdp2),
        Contender("FSDP2, fused AdamW", fused),
        Contender("FSDP2, fused AdamW, heap kept", fused, KEEP_HEAP),
        Contender("the same, kept gathered", [*fused, "--keep-gathered"], KEEP_HEAP),
    ]
    launch = ["mpirun", "-np", str(args.ranks)]
    for memory in [False] * args.rounds + [True]:
        for contender in [ours, *others]:
            measure(contender, launch, reference, memory=memory)
    report(ours, others)


if __name__ == "__main__":
    main()
