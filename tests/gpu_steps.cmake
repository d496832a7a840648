# What ci/gpu runs, for real GPUs and for the simulator.

# All suites in one program, so that they can share a context, and the bundle stays small.
set(suites cuda-tests collectives-tests tensor-tests fsdp-tests checkpoint-tests gpt2-tests
  capi-tests gpt2-objects test-mpi-main test-support)
meshard_test_program(test-gpu-suites ${suites} test-machine-real meshard-internal)
meshard_test_program(test-gpu-suites-simulated ${suites} test-machine-simulated meshard-simulated)

# Once more, with sums through peer memory. Four ranks make both even and uneven nodes.
foreach(suite IN LISTS suites_on_peer_memory)
  set(staging "")
  if(suite STREQUAL "capi")
    set(staging MESHARD_GPU_STAGING_BYTES=65536)
  endif()
  meshard_register(${suite}-simulated-peers-np4
    COMMAND ${MPIEXEC_EXECUTABLE} -n 4 $<TARGET_FILE:test-${suite}-simulated> --gtest_brief=1
    ENVIRONMENT MESHARD_GPU_PEERS=on TEST_SEED=4 ${staging})
endforeach()

add_custom_target(gpu-programs)
set(simulated ${PROJECT_BINARY_DIR}/tests/simulated)
file(MAKE_DIRECTORY ${simulated}/bin ${simulated}/tests)

# Takes the folder of a program in the build, its target, and the target of its simulated twin.
# `ci/gpu build/tests/simulated` finds the twins under the programs' names.
function(meshard_gpu_program folder target twin)
  if(NOT TARGET ${target})
    return()
  endif()
  add_dependencies(gpu-programs ${target})
  file(CREATE_LINK ../../${twin} ${simulated}/${folder}/${target} SYMBOLIC)
  set_property(GLOBAL APPEND_STRING PROPERTY meshard_gpu_programs "${folder}/${target}\n")
endfunction()

meshard_gpu_program(bin meshard-bench bench-simulated)
meshard_gpu_program(bin meshard-cuda-mlp cuda-mlp-simulated)
meshard_gpu_program(bin meshard-gpt2 gpt2-simulated)
meshard_gpu_program(bin meshard-gpu-microbench gpu-microbench-simulated)
meshard_gpu_program(bin meshard-transpose transpose-simulated)
meshard_gpu_program(tests faulty-job faulty-job-simulated)
meshard_gpu_program(tests lost-gpu-rank-job lost-gpu-rank-job-simulated)
meshard_gpu_program(tests saving-job saving-job-simulated)
meshard_gpu_program(tests test-fortran test-fortran-simulated)
meshard_gpu_program(tests test-gpu-kernels test-gpu-kernels-simulated)
meshard_gpu_program(tests test-gpu-suites test-gpu-suites-simulated)
# ci/gpu pack reads this list.
get_property(programs GLOBAL PROPERTY meshard_gpu_programs)
file(WRITE ${PROJECT_BINARY_DIR}/tests/gpu-programs.txt ${programs})

# The ranks share one simulated card, as they do on a machine with one GPU.
if(TARGET meshard-cuda-mlp)
  meshard_register(gpu-steps-simulated
    COMMAND ${PROJECT_SOURCE_DIR}/ci/gpu --logs ${simulated} ${simulated} smoke train
    ENVIRONMENT CUDA_VISIBLE_DEVICES=0 MESHARD_GPU_STAGING_BYTES=65536 MPIEXEC=${MPIEXEC_EXECUTABLE})
endif()
