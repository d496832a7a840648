#!/usr/bin/env bash
# A run of meshard-bench on a Slurm cluster. From the top of a built checkout:
#   sbatch bench/cluster.sbatch
#   sbatch --ntasks-per-node=8 --gpus-per-node=8 --cpus-per-task=8 bench/cluster.sbatch cuda
#SBATCH --job-name=meshard-bench
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=32
#SBATCH --exclusive
#SBATCH --time=00:30:00
set -euo pipefail

# Load the MPI that meshard was built with here, as in: module load openmpi

device=${1:-host}
if [[ $device == cuda ]]; then
  # NCCL works on threads of its own.
  peer=nccl binding=none
else
  peer=mpi binding=core
fi
reports=meshard-bench-$SLURM_JOB_ID
mkdir -p "$reports"

for operation in all_reduce all_gather reduce_scatter all_to_all broadcast; do
  # mpirun takes the nodes and the number of ranks from Slurm. The settings keep MPI's scratch
  # memory mapped, and end a stuck job well inside its time.
  mpirun --bind-to $binding \
    -x MALLOC_MMAP_MAX_=0 -x MALLOC_TRIM_THRESHOLD_=1099511627776 -x MESHARD_TIMEOUT=120 \
    build/bin/meshard-bench $operation -b 8 -e 128M -f 4 --device "$device" --compare $peer \
    --json "$reports/$operation.json"
done
if [[ $device == cuda ]]; then
  # FSDP's reduction beside NCCL's, on both routes.
  for peers in off on; do
    mpirun --bind-to none -x MESHARD_GPU_PEERS=$peers -x NCCL_LAUNCH_ORDER_IMPLICIT=1 -x MESHARD_TIMEOUT=120 \
      build/bin/meshard-bench gradients --device cuda | tee "$reports/gradients-peers-$peers.txt"
  done
fi
echo "To draw them: bench/chart.py $reports/*.json -o $reports/chart.svg"
