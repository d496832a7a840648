find_package(GTest REQUIRED)
include(programs.cmake)

meshard_test_code(test-support STATIC
  support/errors.cpp support/files.cpp support/process.cpp support/reference.cpp support/spread.cpp)
target_compile_definitions(test-support PRIVATE TEST_DATA="${PROJECT_SOURCE_DIR}/tests/data")
# Optimised more than other test code, since it computes the expected value of every checked element.
target_compile_options(test-support PRIVATE $<$<CONFIG:Release>:-O1>)
meshard_test_code(test-machine-real OBJECT support/machine_real.cpp)
meshard_test_code(kernel-tests OBJECT
  kernels/box_test.cpp kernels/cast_test.cpp kernels/exact_sum_test.cpp kernels/float8_test.cpp
  kernels/optimizer_test.cpp kernels/reduce_test.cpp)

if(MESHARD_WITH_CUDA)
  # It needs a GPU, so only ci/gpu runs it.
  meshard_test_code(gpu-kernel-tests OBJECT kernels/gpu_target.cpp kernels/gpu_test.cpp)
  meshard_test_program(test-gpu-kernels gpu-kernel-tests kernel-tests test-machine-real
    test-support meshard-local GTest::gtest_main)
endif()
meshard_test_code(simd-targets OBJECT kernels/simd_targets.cpp)
target_link_libraries(simd-targets PRIVATE hwy::hwy)
# With the kernels' definitions, it lists only the instruction sets that they were compiled for.
target_compile_definitions(simd-targets PRIVATE $<TARGET_PROPERTY:meshard-host-kernels,COMPILE_DEFINITIONS>)
meshard_test_program(test-kernels simd-targets kernel-tests test-support meshard-local GTest::gtest_main)
meshard_register(kernels COMMAND test-kernels --gtest_brief=1)
if(MESHARD_KERNELS_ONLY)
  return()
endif()

meshard_test_code(test-mpi-main OBJECT support/mpi_main.cpp)
meshard_test_code(test-contexts STATIC support/placements.cpp support/shared_context.cpp)
target_link_libraries(test-support INTERFACE test-contexts)
if(MESHARD_WITH_CUDA)
  add_subdirectory(simulator)
  meshard_test_code(test-machine-simulated OBJECT support/machine_simulated.cpp)
endif()

# On the host alone.
meshard_test(local
  checkpoint/safetensors_test.cpp comm/comparison_tree_test.cpp comm/diagnostics_test.cpp
  comm/direct_buffers_test.cpp comm/hardware_test.cpp comm/protocol_tuner_test.cpp
  comm/selection_test.cpp comm/tree_walk_test.cpp core/core_test.cpp device/host_stream_test.cpp
  fsdp/plan_test.cpp layout/decomposition_test.cpp layout/distribution_test.cpp
  layout/layout_test.cpp layout/transfer_test.cpp
  LINK nlohmann_json::nlohmann_json)
meshard_mpi_test(host HOST comm/buffers_test.cpp comm/context_test.cpp comm/errors_test.cpp
  comm/limits_test.cpp comm/matching_test.cpp)

meshard_test_code(resource-tests OBJECT comm/resources_test.cpp support/footprint.cpp)
meshard_test_program(test-resources resource-tests test-mpi-main test-machine-real test-support meshard-internal)
foreach(ranks IN ITEMS 2 6)
  meshard_register(resources-np${ranks}
    COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:test-resources> --gtest_brief=1)
endforeach()

meshard_test_code(large-tests OBJECT comm/large_test.cpp)
meshard_test_program(test-large large-tests test-mpi-main test-machine-real test-support meshard-internal)
meshard_register(large COMMAND ${MPIEXEC_EXECUTABLE} -n 2 $<TARGET_FILE:test-large> --gtest_brief=1)

# Counts of flags, pieces and messages, for more ranks than can be started.
meshard_test_code(scale-tests OBJECT scale/growth_test.cpp scale/large_job_test.cpp
  scale/large_node_test.cpp scale/mirror.cpp scale/simulated_node.cpp)
meshard_test_program(test-scale scale-tests test-mpi-main test-machine-real test-support meshard-internal)
meshard_register(scale COMMAND ${MPIEXEC_EXECUTABLE} -n 1 $<TARGET_FILE:test-scale> --gtest_brief=1)
meshard_register(scale-np32 COMMAND ${MPIEXEC_EXECUTABLE} -n 32 $<TARGET_FILE:test-scale> --gtest_brief=1
  --gtest_filter=Growth.*)

# On both devices.
meshard_mpi_test(collectives HOST SIMULATOR RANDOM
  comm/collectives_property_test.cpp comm/collectives_test.cpp comm/ensemble_test.cpp
  comm/groups_test.cpp comm/mesh_test.cpp comm/messages_test.cpp comm/preemption_test.cpp
  comm/requests_test.cpp comm/soak_test.cpp comm/timeline_test.cpp comm/trial.cpp comm/variants_test.cpp
  LINK nlohmann_json::nlohmann_json)
meshard_mpi_test(tensor HOST SIMULATOR RANDOM
  tensor/fill_test.cpp tensor/halo_test.cpp tensor/property_test.cpp tensor/redistribution_test.cpp
  tensor/statistics_test.cpp tensor/tensor_test.cpp)
meshard_mpi_test(checkpoint HOST SIMULATOR RANDOM
  api/guards_test.cpp checkpoint/folder_test.cpp checkpoint/format_test.cpp checkpoint/load_test.cpp
  checkpoint/replicas_test.cpp checkpoint/reshard_test.cpp checkpoint/series_test.cpp
  checkpoint/listing_test.cpp checkpoint/npy_test.cpp checkpoint/rows_test.cpp checkpoint/state_test.cpp
  checkpoint/mappings_property_test.cpp checkpoint/mappings_test.cpp checkpoint/narrowing_test.cpp
  checkpoint/settings_test.cpp)
meshard_mpi_test(fsdp HOST SIMULATOR RANDOM
  fsdp/bad_gradients_test.cpp fsdp/gathers_test.cpp fsdp/gradients_test.cpp fsdp/hooks_test.cpp
  fsdp/meshes_test.cpp fsdp/muon_test.cpp fsdp/optimizer_state_test.cpp fsdp/scheduler_test.cpp
  fsdp/shared_weights_test.cpp fsdp/step_test.cpp)
meshard_mpi_test(allocations HOST SIMULATOR fsdp/allocation_test.cpp
  LINK ${CMAKE_DL_LIBS} -Wl,--wrap=mmap)

# The C API, on the host through the library that users get.
meshard_test_code(capi-tests OBJECT capi/collectives_test.cpp capi/groups_test.cpp
  capi/requests_test.cpp capi/simulation_test.cpp capi/state_test.cpp capi/training_test.cpp
  capi/variants_test.cpp)
meshard_test_code(binary-interface OBJECT capi/binary_interface.c)
set_target_properties(binary-interface PROPERTIES C_STANDARD 11)
meshard_test_program(test-capi capi-tests test-mpi-main test-machine-real test-support meshard fmt::fmt)
meshard_register_ranks(capi 1)
if(MESHARD_WITH_CUDA)
  meshard_test_program(test-capi-simulated
    capi-tests test-mpi-main test-machine-simulated test-support meshard-simulated)
  foreach(ranks IN ITEMS 2 3)
    meshard_register(capi-simulated-np${ranks}
      COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:test-capi-simulated> --gtest_brief=1
      ENVIRONMENT MESHARD_GPU_STAGING_BYTES=65536)
  endforeach()
endif()
if(NOT MESHARD_STATIC)
  # Not CMAKE_NM: beside clang that is llvm-nm, which does not demangle versioned names.
  meshard_register(exports COMMAND ${CMAKE_COMMAND} -DNM=nm -DLIBRARY=$<TARGET_FILE:meshard>
    -DHEADERS=${PROJECT_SOURCE_DIR}/include -P ${CMAKE_CURRENT_SOURCE_DIR}/package/exports.cmake)
endif()
add_subdirectory(docs)

# A seventh is not exact in any dtype, and seven nodes make an incomplete tree.
meshard_register(collectives-np7 COMMAND ${MPIEXEC_EXECUTABLE} -n 7 $<TARGET_FILE:test-collectives>
  --gtest_brief=1 --gtest_filter=*Averages*:*OnAllRanks*)

foreach(suite IN ITEMS collectives collectives-simulated)
  if(TARGET test-${suite})
    meshard_register(${suite}-np8 COMMAND ${MPIEXEC_EXECUTABLE} -n 8 $<TARGET_FILE:test-${suite}>
      --gtest_brief=1 --gtest_filter=Variants.*)
  endif()
endforeach()

# Eight ranks make a mesh of three axes.
foreach(suite IN ITEMS tensor tensor-simulated)
  if(TARGET test-${suite})
    meshard_register(${suite}-np8 COMMAND ${MPIEXEC_EXECUTABLE} -n 8 $<TARGET_FILE:test-${suite}> --gtest_brief=1)
  endif()
endforeach()
foreach(suite IN ITEMS fsdp fsdp-simulated)
  if(TARGET test-${suite})
    meshard_register(${suite}-np8 COMMAND ${MPIEXEC_EXECUTABLE} -n 8 $<TARGET_FILE:test-${suite}>
      --gtest_brief=1 --gtest_filter=ModelMeshes.*:RandomModels.*)
  endif()
endforeach()

# On GPUs alone.
if(MESHARD_WITH_CUDA)
  meshard_test_program(test-gpu-kernels-simulated gpu-kernel-tests kernel-tests
    test-machine-simulated test-support meshard-simulated GTest::gtest_main)
  meshard_register(gpu-kernels-simulated COMMAND test-gpu-kernels-simulated --gtest_brief=1)
  meshard_mpi_test(cuda SIMULATOR comm/gpu_routes_test.cpp device/cuda_test.cpp device/graph_test.cpp)

  # These ask the simulator what happened, or have it fail.
  meshard_mpi_test(nccl SIMULATOR
    comm/nccl/bootstrap_test.cpp comm/nccl/check_test.cpp comm/nccl/comparison_test.cpp
    comm/nccl/host_cost_test.cpp comm/nccl/launches_test.cpp comm/nccl/memory_test.cpp
    comm/nccl/overlap_test.cpp comm/nccl/peer_memory_test.cpp fsdp/gpu_schedule_test.cpp)
  meshard_register(gpu-memory-simulated-np8 COMMAND ${MPIEXEC_EXECUTABLE} -n 8
    $<TARGET_FILE:test-nccl-simulated> --gtest_brief=1 --gtest_filter=GpuMemory.OfFsdp*:PeerSums.AUnit*)
  meshard_register(gpu-overlap-simulated-np16 COMMAND ${MPIEXEC_EXECUTABLE} -n 16
    $<TARGET_FILE:test-nccl-simulated> --gtest_brief=1 --gtest_filter=Overlap.OfTheNetwork*:Overlap.OfAll*)
  # Beyond eight ranks, calls are compared along a tree, or without a thread along a ring.
  set(comparisons ${MPIEXEC_EXECUTABLE} -n 10 $<TARGET_FILE:test-nccl-simulated> --gtest_brief=1
    --gtest_filter=Compared.*/GivesWrongData)
  meshard_register(comparisons-simulated-np10 COMMAND ${comparisons})
  meshard_register(comparisons-simulated-np10-plain-init COMMAND ${comparisons}
    ENVIRONMENT TEST_PLAIN_MPI_INIT=1)
  meshard_test_code(gpu-fault-tests OBJECT comm/nccl/faults_test.cpp)
  meshard_test_program(test-gpu-faults-simulated gpu-fault-tests test-mpi-main
    test-machine-simulated test-support meshard-simulated)
  meshard_register(gpu-faults-simulated
    COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:test-gpu-faults-simulated> --gtest_brief=1)
  set_tests_properties(gpu-faults-simulated PROPERTIES LABELS waits)
  meshard_test_code(simulator-tests OBJECT kernels/divider_test.cpp simulator/simulator_test.cpp)
  target_include_directories(simulator-tests BEFORE PRIVATE simulator/twin)
  meshard_test_program(test-simulator
    simulator-tests test-support meshard-simulated GTest::gtest_main)
  meshard_register(simulator COMMAND test-simulator --gtest_brief=1)
endif()

# Whole jobs.
meshard_test_code(scenario-code OBJECT jobs/scenarios.cpp)
meshard_test_code(failing-test OBJECT support/fails_on_last_rank.cpp)
meshard_test_program(scenarios scenario-code test-machine-real meshard-internal)
meshard_test_program(fails-on-last-rank failing-test test-mpi-main meshard-internal)
meshard_test_code(saving-code OBJECT jobs/saving_job.cpp)
meshard_test_program(saving-job saving-code test-machine-real meshard-internal)
meshard_test_code(slow-start-code OBJECT jobs/slow_start_job.cpp)
meshard_test_program(slow-start-job slow-start-code meshard-internal)
meshard_test_code(direct-buffers-code OBJECT jobs/direct_buffers_job.cpp)
meshard_test_program(direct-buffers-job direct-buffers-code meshard-internal)
meshard_test(jobs jobs/endings_test.cpp jobs/jobs_test.cpp)
set_tests_properties(jobs PROPERTIES LABELS waits)
meshard_test_runs(jobs SCENARIOS scenarios FAILS_ON_LAST_RANK fails-on-last-rank SAVING_JOB saving-job
  SLOW_START_JOB slow-start-job DIRECT_BUFFERS_JOB direct-buffers-job)
if(MESHARD_WITH_CUDA)
  meshard_test_program(scenarios-simulated scenario-code test-machine-simulated meshard-simulated)
  meshard_test_program(saving-job-simulated saving-code test-machine-simulated meshard-simulated)
  meshard_test_code(lost-gpu-rank-code OBJECT jobs/lost_gpu_rank_job.cpp)
  meshard_test_program(lost-gpu-rank-job lost-gpu-rank-code test-machine-real meshard-internal)
  meshard_test_program(lost-gpu-rank-job-simulated
    lost-gpu-rank-code test-machine-simulated meshard-simulated)
  target_sources(jobs-tests PRIVATE jobs/lost_gpu_rank_test.cpp)
  meshard_test_runs(jobs SIMULATED_SCENARIOS scenarios-simulated
    LOST_GPU_RANK_JOB lost-gpu-rank-job-simulated SIMULATED_SAVING_JOB saving-job-simulated)
endif()
meshard_test_code(faulty-code OBJECT jobs/faulty_job.cpp)
meshard_test_program(faulty-job faulty-code test-machine-real meshard-internal)
meshard_test(fault-matrix jobs/fault_matrix_test.cpp)
meshard_test_runs(fault-matrix FAULTY_JOB faulty-job)
# It checks deadlines, and keeps both cores busy by itself.
set_tests_properties(fault-matrix PROPERTIES RUN_SERIAL ON LABELS waits)
if(MESHARD_WITH_CUDA)
  meshard_test_program(faulty-job-simulated faulty-code test-machine-simulated meshard-simulated)
  meshard_test_runs(fault-matrix SIMULATED_FAULTY_JOB faulty-job-simulated)
endif()

# Saves on a disk that fails.
meshard_test_code(disk-faults OBJECT checkpoint/disk_faults.cpp)
target_link_options(disk-faults INTERFACE LINKER:--wrap=open,--wrap=pwrite,--wrap=ftruncate
  LINKER:--wrap=fsync,--wrap=close,--wrap=mkdir,--wrap=rename,--wrap=unlink,--wrap=rmdir)
meshard_test_code(save-fault-tests OBJECT checkpoint/faults_test.cpp)
meshard_test_program(test-save-faults save-fault-tests disk-faults test-mpi-main test-machine-real
  test-support meshard-internal)
meshard_register(save-faults
  COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:test-save-faults> --gtest_brief=1)
meshard_test_code(crashing-code OBJECT checkpoint/crashing_save.cpp)
meshard_test_program(crashing-save crashing-code disk-faults test-support meshard-internal)
meshard_test(crashes checkpoint/crash_test.cpp)
meshard_test_runs(crashes CRASHING_SAVE crashing-save)
# ci/fuzz builds it. This is for the linter.
meshard_test_code(fuzz-readers OBJECT EXCLUDE_FROM_ALL checkpoint/fuzz_readers.cpp)

if(TARGET meshard-tool)
  meshard_test(tools tools/checkpoint_test.cpp tools/export_test.cpp tools/info_test.cpp tools/layout_test.cpp
    tools/plan_test.cpp LINK nlohmann_json::nlohmann_json)
  meshard_test_runs(tools TOOL meshard-tool)
endif()

if(MESHARD_BUILD_EXAMPLES)
  # Its objects, not its library, which would bring the real meshard into the simulator.
  add_library(gpt2-objects INTERFACE)
  target_include_directories(gpt2-objects INTERFACE ${PROJECT_SOURCE_DIR}/examples/gpt2)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)
  target_link_libraries(gpt2-objects INTERFACE
    $<TARGET_OBJECTS:meshard-gpt2-model> PkgConfig::OpenBLAS nlohmann_json::nlohmann_json)
  meshard_mpi_test(gpt2 HOST SIMULATOR gpt2/model_test.cpp LINK gpt2-objects)
  meshard_test(trainer gpt2/trainer_test.cpp LINK nlohmann_json::nlohmann_json)
  meshard_test_runs(trainer TRAINER meshard-gpt2)
  target_compile_definitions(trainer-tests PRIVATE TRAIN_SBATCH="${PROJECT_SOURCE_DIR}/examples/gpt2/train.sbatch")
  if(MESHARD_WITH_CUDA)
    meshard_test_program(gpt2-simulated $<TARGET_OBJECTS:meshard-gpt2> gpt2-objects meshard-simulated)
    meshard_test_runs(trainer SIMULATED_TRAINER gpt2-simulated)
  endif()
endif()

# The other examples and the benchmarks, for GPUs from their own objects. Each fails on a wrong result.
if(TARGET meshard-fit)
  meshard_test(languages examples/languages_test.cpp)
  meshard_test_runs(languages FIT meshard-fit POISSON meshard-poisson EXPERTS meshard-experts
    PIPELINE meshard-pipeline)
  if(TARGET meshard-particles)
    meshard_test_runs(languages PARTICLES meshard-particles)
  endif()
endif()
if(TARGET meshard-heat)
  add_subdirectory(fortran)
endif()
if(TARGET meshard-transpose)
  meshard_register(transpose COMMAND ${MPIEXEC_EXECUTABLE} -n 6 $<TARGET_FILE:meshard-transpose>)
  if(MESHARD_WITH_CUDA)
    meshard_test_program(transpose-simulated $<TARGET_OBJECTS:meshard-transpose> meshard-simulated)
    meshard_register(transpose-simulated
      COMMAND ${MPIEXEC_EXECUTABLE} -n 4 $<TARGET_FILE:transpose-simulated> cuda
      ENVIRONMENT MESHARD_GPU_STAGING_BYTES=65536)
  endif()
endif()
if(TARGET meshard-cuda-mlp)
  meshard_test_code(simulated-cublas OBJECT examples/simulated_cublas.cpp)
  meshard_test_program(cuda-mlp-simulated
    $<TARGET_OBJECTS:meshard-cuda-mlp> simulated-cublas meshard-simulated)
endif()
if(TARGET meshard-bench)
  meshard_test_code(refusing-code OBJECT support/refuse_single_copy.cpp)
  meshard_test_program(refuse-single-copy refusing-code)
  meshard_test(bench bench/bench_test.cpp bench/pattern_test.cpp bench/selftest_test.cpp
    LINK nlohmann_json::nlohmann_json)
  target_sources(test-bench PRIVATE $<TARGET_OBJECTS:meshard-bench-checks>)
  meshard_test_runs(bench BENCH meshard-bench REFUSE_SINGLE_COPY refuse-single-copy)
  if(TARGET meshard-tool)
    meshard_test_runs(bench TOOL meshard-tool)
  endif()
  if(MESHARD_WITH_CUDA)
    meshard_test_program(bench-simulated $<TARGET_OBJECTS:meshard-bench>
      $<TARGET_OBJECTS:meshard-bench-checks> meshard-simulated
      $<TARGET_NAME_IF_EXISTS:PkgConfig::PETSc>)
    meshard_test_runs(bench SIMULATED_BENCH bench-simulated)
  endif()
endif()
if(TARGET meshard-microbench)
  meshard_register(microbench COMMAND meshard-microbench "--benchmark_filter=/32768/|/1024$"
    --benchmark_min_time=0.001)
endif()
if(TARGET meshard-gpu-microbench)
  find_package(benchmark REQUIRED)
  meshard_test_program(gpu-microbench-simulated
    $<TARGET_OBJECTS:meshard-gpu-microbench> benchmark::benchmark meshard-simulated)
  meshard_register(gpu-microbench-simulated COMMAND gpu-microbench-simulated --benchmark_filter=/4096/)
endif()
if(MESHARD_WITH_CUDA AND MESHARD_BUILD_EXAMPLES)
  include(gpu_steps.cmake)
endif()
