#!/usr/bin/env bash
# Training that outlasts Slurm's time limit and preemption. From the top of a built checkout:
#   sbatch examples/gpt2/train.sbatch --weights distilgpt2 --tokens distilgpt2/tokens.bin --steps 9000
#SBATCH --job-name=meshard-gpt2
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=32
#SBATCH --time=04:00:00
# Slurm sends this to the ranks five minutes before the limit. Allow for a step and a save.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Load the MPI that meshard was built with here, as in: module load openmpi

run=run-$SLURM_JOB_ID
log=$(mktemp)
trap 'rm -f "$log"' EXIT

# Not mpirun, which answers a SIGTERM by killing its ranks within seconds. With --resume, the same
# command starts the run and continues it.
srun --mpi=pmix build/bin/meshard-gpt2 --save "$run" --resume "$run" --save-every 500 --keep 2 "$@" |
  tee "$log"

if grep -q '^stopping after step' "$log"; then scontrol requeue "$SLURM_JOB_ID"; fi
