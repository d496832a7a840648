# shellcheck shell=bash
# shellcheck disable=SC2034,SC2154 # The variables are shared with ci/gpu, which sources this.
# The steps of ci/gpu. Each ends within 9 minutes, and `first` within 5. `all` runs them in turn.

known_steps=(first kernels smoke train python llama host jobs suites-{1,2,3,4,6,8} peers-{2,3,4,6,8} sanitizer
  tuning benchmarks all)

# These judge a run. Their last two arguments are its log and its status.

succeeded() { (($2 == 0)); }

# A filter that matches no test is no success.
ran_tests() { (($2 == 0)) && grep -qE '^\[  PASSED  \] [1-9]' "$1"; }

# A fallback to NCCL gives the right results too, but says so.
ran_tests_on_peer_memory() { ran_tests "$@" && ! grep -m 1 "cannot read each other's" "$1"; }

# Takes a pattern for the lines of a benchmark that the summary should show.
showing() { (($3 == 0)) && grep -E "$1" "$2" | tr -s ' ' | paste -sd ';'; }

# Takes a pattern for the job's error.
failed_with() { (($3 == 1)) && grep -qE "^error: .*$1" "$2"; }

# The same, but the error must have reached the program, which shows that NCCL's abort worked.
threw() { failed_with "$@" && ! grep -q 'ends the process' "$2"; }

# Takes the path of a checkpoint.
saved_before_failing() { failed_with "the user's own error" "$2" "$3" && [[ -f $1/meshard.json ]]; }

# Takes a file with the expected steps, and the largest difference that a loss may have.
has_losses() {
  (($4 == 0)) && awk -v tolerance="$2" '
    NR == FNR && $1 == "\"step\":" { step = $2 + 0 }
    NR == FNR && $1 == "\"loss\":" { expected[step] = $2 + 0; steps++ }
    NR != FNR && $1 == "step" && $3 == "loss" && ($2 in expected) {
      difference = $4 > expected[$2] ? $4 - expected[$2] : expected[$2] - $4
      if ($4 ~ /^[0-9.]+$/ && difference <= tolerance) close_steps++
      if (difference > largest) largest = difference
    }
    END {
      printf "%d of %d losses are within %g of the reference; the largest difference is %g\n",
        close_steps, steps, tolerance, largest
      exit !(steps > 0 && close_steps == steps)
    }' "$1" "$3"
}

check=(succeeded)
wrapper=()

# One test or a few of each layer. Those with placements run on one node.
smoke_tests='Cuda.*:CCalls.Reduce:Collectives.*/OneNode:RandomCalls.OnAllRanks/OneNode'
smoke_tests+=':Messages.*/OneNode:Tensors.ScatterAndGather*:Redistributions.TermsAreAdded*'
smoke_tests+=':Step.ShardedAdamW*:Scheduler.NoStaleCopy*/OneNode:Format.EachVersionLoadsWhole'
smoke_tests+=':BadGradients.*:LikePyTorch.*:SharedWeights.*:SavedReplicas.*:Steps.WithParameters*'
smoke_tests+=':Runs.ASaveInTheMiddle*:TinyGpt2.*/OneNode:Groups.ASplit*:Groups.ADuplicate*'
smoke_tests+=':Requests.OfEveryCall*:Requests.RunACallback*:PostedReceives.*/OneNode'
smoke_tests+=':GpuRoutes.*OnOneNode:PlacedGraphs.*/OneNode'
smoke_tests+=':RandomHalos.*/OneNode:Variants.*/OneNode:Statistics.OfDoubles*:RowArrays.LieOn*'
smoke_tests+=':Hooks.Overlapping*:RandomModels.*/OneNode:GathersAcrossNodes.ASlow*:Gathers.Frozen*'
smoke_tests+=':MuonSteps.Match*:OptimizerStates.Rounding*:OptimizerStates.AParamState*:CTraining.*'

# Takes a name, a limit, a number of ranks and a filter.
run_suites() {
  local check=(ran_tests)
  [[ ${MESHARD_GPU_PEERS:-} != on ]] || check=(ran_tests_on_peer_memory)
  run "$1" "$2" "$3" tests/test-gpu-suites --gtest_filter="$4"
}

# Takes a device, a dtype, a tolerance and further flags. The reference is PyTorch's run of the same model.
run_trainer() {
  local model=$TEST_DATA/tiny-gpt2
  local check=(has_losses "$model/expected.json" "$3")
  run "trainer-$1-$2-np2" 40 2 bin/meshard-gpt2 --device "$1" --param-dtype "$2" --weights "$model" \
    --tokens "$model/tokens.bin" --steps 12 --batch 12 --seq 16 --lr 0.003 --weight-decay 0.1 --clip 1 \
    "${@:4}"
}

step_kernels() {
  run microbench 60 0 bin/meshard-gpu-microbench --benchmark_out="$logs/microbench.json"
  local check=(ran_tests)
  run kernels 60 0 tests/test-gpu-kernels
}

step_smoke() {
  local ranks
  for ranks in 1 2 3 4; do run_suites "smoke-np$ranks" 50 $ranks "$smoke_tests"; done
}

step_train() {
  local check=(has_losses "$TEST_DATA/cuda-mlp/expected.json" 2e-3)
  run cuda-mlp-np2 40 2 bin/meshard-cuda-mlp
  run_trainer cuda f32 1e-4
  run_trainer cuda bf16 5e-3
  run_trainer cuda fp8 2e-2 --offload
}

# The last 70 seconds are kept for the training, whatever hangs before it.
step_first() {
  step_ends=$((SECONDS + 215))
  step_kernels
  step_smoke
  step_ends=$((step_ends + 70))
  step_train
}

# Takes a step's name and Python modules. Says why the step cannot run, unless python3 imports them.
has_python_with() {
  local problem
  if ! problem=$(python3 -c "import $2" 2>&1); then
    skip "$1" "python3 cannot import $2: ${problem##*$'\n'}"
    return 1
  fi
}

# Takes a name, a limit, a number of ranks or 0, and a test of tests/python.
run_pytest() {
  local check=(showing ' passed') wrapper=(python3 -m pytest -qx --color=no -p no:cacheprovider)
  run "$1" "$2" "$3" "$PWD/tests/python/$4"
}

step_python() {
  has_python_with python "meshard, numpy, pytest" || return 0
  run_pytest python-arrays-np2 90 2 numpy_ranks/test_gpu.py
  has_python_with python-torch torch || return 0
  run_pytest python-torch-np1 180 1 torch_ranks
  run_pytest python-torch-np2 260 2 torch_ranks
}

# examples/llama on a small random model. Its test starts jobs of 1, 2 and 3 ranks.
step_llama() {
  has_python_with llama "meshard, pytest, torch, transformers" || return 0
  TEST_RANK_WRAPPER=$( ((gpus >= 3)) || echo "$PWD/ci/share-gpu") run_pytest llama 500 0 test_llama_example.py
}

step_host() { run_trainer host f32 1e-4; }

step_jobs() {
  run transpose-np2 60 2 bin/meshard-transpose cuda
  run fortran-np3 90 3 tests/test-fortran "$(mktemp -d -p "$work")" cuda
  run selftest-np2 90 2 bin/meshard-bench selftest --device cuda
  local check=(failed_with 'disagree on call 2') behaviour
  run mismatch-np2 60 2 tests/faulty-job miscounts 1
  check=(saved_before_failing "$work/saved")
  run save-outlives-exception-np2 60 2 tests/saving-job run_and_throw "$work/saved"
  local absent='rank 1 .* did not arrive at call 2'
  check=(threw "$absent")
  for behaviour in wait-in-cuda fill-the-queue launch-a-graph; do
    MESHARD_TIMEOUT=15 run "lost-rank-$behaviour" 75 2 tests/lost-gpu-rank-job $behaviour
  done
  for behaviour in sum-in-order launch-a-graph-in-order; do
    MESHARD_GPU_PEERS=on MESHARD_TIMEOUT=15 run "lost-peer-$behaviour" 75 2 tests/lost-gpu-rank-job $behaviour
  done
  check=(failed_with "$absent.*ends the process")
  MESHARD_TIMEOUT=15 run lost-rank-wait-in-mpi 75 2 tests/lost-gpu-rank-job wait-in-mpi
}

# Takes a name and a number of ranks. Tests share a context until their options change, so each
# placement has a run of its own.
run_all_suites() {
  local placement placements others=""
  if (($2 > 4 && $2 > gpus)); then
    skip "$1-$2" "it needs $2 GPUs"
    return
  fi
  run "list-np$2" 20 "$2" tests/test-gpu-suites --gtest_list_tests
  mapfile -t placements < <(sed -nE 's|^  [A-Za-z0-9]+/([A-Za-z]+) .*|\1|p' "$logs/list-np$2.log" | sort -u)
  for placement in "${placements[@]}"; do others+=":*/$placement"; done
  run_suites "$1-np$2" 300 "$2" "-${others#:}"
  for placement in "${placements[@]}"; do run_suites "$1-np$2-$placement" 150 "$2" "*/$placement"; done
}

step_sanitizer() {
  local sanitizer tool
  if ! sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer); then
    skip sanitizer "there is no compute-sanitizer"
    return
  fi
  local check=(ran_tests) wrapper
  for tool in memcheck racecheck synccheck; do
    wrapper=("$sanitizer" --error-exitcode 9 --report-api-errors no --tool "$tool")
    run "kernels-$tool" 120 0 tests/test-gpu-kernels --gtest_filter='-*IndicesPassThirtyTwoBits*'
  done
  wrapper=("$sanitizer" --error-exitcode 9 --report-api-errors no --tool memcheck)
  run_suites smoke-np2-memcheck 180 2 "$smoke_tests"
}

# The kernels beside a copy and beside PyTorch's, and what Nsight Compute says of each.
step_tuning() {
  local profiler wrapper
  if python3 -c 'import torch' 2>/dev/null; then
    local check=(showing '^\| (cast/f32_to_bf16|reduce/eight|sum_squares|adamw/32|box_copy/rows_of_(1024|3) )')
    wrapper=(python3 "$PWD/bench/compare_kernels.py")
    run kernels-beside-pytorch 200 0 bin/meshard-gpu-microbench
  else
    skip kernels-beside-pytorch "python3 has no PyTorch"
  fi
  if ! profiler=$(PATH=$PATH:/usr/local/cuda/bin command -v ncu); then
    skip kernels-profile "there is no Nsight Compute"
    return
  fi
  local check=(succeeded)
  # The program marks each kernel's first launch, so the timed ones are not profiled.
  wrapper=("$profiler" --clock-control none --nvtx --nvtx-include checked/ --section SpeedOfLight
    --section MemoryWorkloadAnalysis --section Occupancy)
  run kernels-profile 240 0 bin/meshard-gpu-microbench --benchmark_filter=/134217728/
}

# On one GPU, two ranks share it. That checks the benchmarks, but their times mean nothing.
step_benchmarks() {
  local ranks=$((gpus > 1 ? gpus : 2)) largest=256M gradients=400M operation buffers
  local check=(succeeded)
  ((gpus > 1)) || largest=1M gradients=1M
  local sweep=(--device cuda --compare nccl -b 4K -e "$largest" -f 16)
  for operation in all_reduce all_gather reduce_scatter all_to_all broadcast redistribute; do
    for buffers in user library; do
      run "bench-$operation-$buffers" 60 $ranks bin/meshard-bench $operation "${sweep[@]}" \
        --back-to-back --buffers $buffers --json "$logs/$operation-$buffers.json"
    done
  done
  local peers
  for peers in on off; do
    check=(showing '^ *[0-9]+  ')
    MESHARD_GPU_PEERS=$peers run "bench-gradients-peers-$peers" 90 $ranks bin/meshard-bench gradients \
      --device cuda -b $gradients -e $gradients --json "$logs/gradients-peers-$peers.json"
  done
  # NCCL's time over meshard's. A call that takes 1.5 times as long shows as 0.67.
  check=(showing Speedup)
  run bench-host-time 60 $ranks bin/meshard-bench all_reduce --device cuda --compare nccl -b 4K -e 4K \
    --host-time -n 100 --one-form --json "$logs/host-time.json"
  check=(succeeded)
  run bench-latency 60 $ranks bin/meshard-bench all_reduce --device cuda --compare nccl -b 8 -e 4K -f 8 \
    --json "$logs/latency.json"
  run bench-halo 60 $ranks bin/meshard-bench halo --device cuda --json "$logs/halo.json"
  run bench-dot 60 "$gpus" bin/meshard-bench dot --device cuda --json "$logs/dot.json"
  run bench-step 90 "$gpus" bin/meshard-bench step --device cuda --json "$logs/step.json"
  for operation in --param-dtype=fp8 --offload; do
    run "bench-step${operation%=*}" 60 "$gpus" bin/meshard-bench step --device cuda $operation --compare plain
  done
  run bench-groups 60 $ranks bin/meshard-bench groups --device cuda -n 100 --json "$logs/groups.json"
  run bench-checkpoint 90 "$gpus" bin/meshard-bench checkpoint --device cuda --dir "$work" -n 2 \
    --json "$logs/checkpoint.json"
}

run_step() {
  local each
  step_ends=$((SECONDS + 540))
  case $1 in
    all) for each in first python llama host jobs suites-{1,2,3,4,6,8} peers-{2,3,4,6,8} sanitizer tuning benchmarks; do
      run_step "$each"
    done ;;
    suites-*) MESHARD_GPU_PEERS=off run_all_suites suites "${1#suites-}" ;;
    peers-*) MESHARD_GPU_PEERS=on run_all_suites peers "${1#peers-}" ;;
    *) "step_$1" ;;
  esac
}
