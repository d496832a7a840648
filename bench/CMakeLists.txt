# The benchmarks use the library's kernels directly, and so its private headers.
function(meshard_benchmark name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE fmt::fmt)
  target_compile_options(${name} PRIVATE -ffp-contract=off)
  meshard_warnings(${name})
endfunction()

if(NOT MESHARD_KERNELS_ONLY)
  find_package(CLI11 2 REQUIRED)
  option(MESHARD_BENCH_PETSC "Let meshard-bench compare with PETSc, which must use the same MPI" OFF)
  # The parts that judge results, which have tests of their own.
  meshard_part(meshard-bench-checks
    collectives/job.cpp collectives/pattern.cpp facts.cpp selftest/binding.cpp selftest/links.cpp)
  target_link_libraries(meshard-bench-checks PRIVATE MPI::MPI_CXX nlohmann_json::nlohmann_json)
  # It times the library that users get. What that library hides, and the peers and checks need,
  # comes from a second copy, which holds no collective and which the program does not export.
  meshard_library(meshard-bench-support STATIC EXCLUDE_FROM_ALL PARTS ${MESHARD_SUPPORT_PARTS})
  target_link_libraries(meshard-bench-support PRIVATE PkgConfig::xxHash ${MESHARD_GPU_LIBRARIES})
  meshard_benchmark(meshard-bench $<TARGET_OBJECTS:meshard-bench-checks>
    main.cpp step/meshard_stepper.cpp step/mpi_stepper.cpp step/step.cpp step/workload.cpp
    checkpoint/checkpoint.cpp gradients/gradients.cpp groups/groups.cpp
    race.cpp table.cpp dot/dot.cpp variants/variants.cpp halo/halo.cpp halo/mpi_halos.cpp
    halo/$<IF:$<BOOL:${MESHARD_BENCH_PETSC}>,petsc_halos,without_petsc>.cpp
    ../src/tools/model_config.cpp ../src/tools/model_tensors.cpp
    ../src/tools/model_shape.cpp ../src/tools/step_cost.cpp
    collectives/mpi_peer.cpp collectives/options.cpp collectives/peer.cpp collectives/report.cpp
    collectives/sweep.cpp selftest/selftest.cpp
    collectives/$<IF:$<BOOL:${MESHARD_WITH_CUDA}>,nccl_peer,without_nccl>.cpp)
  target_link_libraries(meshard-bench PRIVATE meshard meshard-bench-support CLI11::CLI11
    nlohmann_json::nlohmann_json $<TARGET_NAME_IF_EXISTS:meshard-cuda-headers>)
  if(MESHARD_BENCH_PETSC)
    pkg_check_modules(PETSc REQUIRED IMPORTED_TARGET GLOBAL PETSc)
    target_link_libraries(meshard-bench PRIVATE PkgConfig::PETSc)
    # Its header turns MPI's functions into macros.
    set_source_files_properties(halo/petsc_halos.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
  endif()
  target_link_options(meshard-bench PRIVATE LINKER:--exclude-libs,libmeshard-bench-support.a)
  # It reads the state of a context, and UBSan's vptr check would need type_info that the library hides.
  target_compile_options(meshard-bench PRIVATE -fno-sanitize=vptr)
endif()

find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(NOTICE "The kernels' benchmarks are left out, because Google Benchmark was not found.")
  return()
endif()
if(NOT MESHARD_KERNELS_ONLY)
  meshard_benchmark(meshard-microbench host_kernels.cpp planning.cpp)
  target_link_libraries(meshard-microbench PRIVATE meshard-internal benchmark::benchmark)
endif()
if(MESHARD_WITH_CUDA)
  meshard_benchmark(meshard-gpu-microbench gpu_kernels.cpp)
  target_link_libraries(meshard-gpu-microbench PRIVATE meshard-local benchmark::benchmark)
endif()
