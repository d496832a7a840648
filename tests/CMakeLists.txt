find_package(GTest REQUIRED)

# Open MPI refuses root and more ranks than cores unless told, and needs no ssh or network here.
# It also waits a second between signals when it ends a job, which the fault tests can spare.
set(test_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_plm=^rsh OMPI_MCA_odls_base_sigkill_timeout=0
  OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader)

function(meshard_test_target target)
  target_include_directories(${target} PRIVATE
    ${CMAKE_CURRENT_SOURCE_DIR} ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE meshard::meshard GTest::gtest fmt::fmt)
  target_compile_definitions(${target} PRIVATE
    TEST_DATA="${CMAKE_CURRENT_SOURCE_DIR}/data" MPIEXEC="${MPIEXEC_EXECUTABLE}")
  # Tests take longer to compile than to run. Their references must not fuse operations.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-O1> -ffp-contract=off)
  set_target_properties(${target} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
  meshard_warnings(${target})
endfunction()

add_library(test-support STATIC
  support/errors.cpp support/files.cpp support/process.cpp support/reference.cpp)
add_library(test-mpi-main STATIC support/mpi_main.cpp)
meshard_test_target(test-support)
meshard_test_target(test-mpi-main)

function(meshard_register name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${test_environment};${arg_ENVIRONMENT}" TIMEOUT 600)
endfunction()

# A GoogleTest program that runs as one process.
function(meshard_test name)
  add_executable(test-${name} ${ARGN})
  meshard_test_target(test-${name})
  target_link_libraries(test-${name} PRIVATE test-support GTest::gtest_main)
  meshard_register(${name} COMMAND test-${name} --gtest_brief=1)
endfunction()

# One that runs under mpirun at each rank count, and once more below MPI_THREAD_MULTIPLE.
function(meshard_mpi_test name)
  add_executable(test-${name} ${ARGN})
  meshard_test_target(test-${name})
  target_link_libraries(test-${name} PRIVATE test-support test-mpi-main)
  set(program $<TARGET_FILE:test-${name}> --gtest_brief=1)
  foreach(ranks 1 2 3 4 6)
    meshard_register(${name}-np${ranks} COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} ${program})
  endforeach()
  meshard_register(${name}-np3-plain-init COMMAND ${MPIEXEC_EXECUTABLE} -n 3 ${program}
    ENVIRONMENT TEST_PLAIN_MPI_INIT=1)
endfunction()

meshard_test(local
  checkpoint/safetensors_test.cpp core/core_test.cpp device/host_stream_test.cpp fsdp/plan_test.cpp
  layout/layout_test.cpp)
meshard_test(kernels kernels/cast_test.cpp kernels/optimizer_test.cpp kernels/reduce_test.cpp)
target_link_libraries(test-kernels PRIVATE hwy::hwy)

meshard_mpi_test(comm
  comm/buffers_test.cpp comm/collectives_property_test.cpp comm/collectives_test.cpp
  comm/errors_test.cpp comm/mesh_test.cpp)
meshard_mpi_test(checkpoint checkpoint/load_test.cpp)
meshard_mpi_test(fsdp fsdp/scheduler_test.cpp fsdp/step_test.cpp)
meshard_mpi_test(allocations fsdp/allocation_test.cpp)
target_link_libraries(test-allocations PRIVATE ${CMAKE_DL_LIBS})

add_executable(scenarios jobs/scenarios.cpp)
add_executable(fails-on-last-rank support/fails_on_last_rank.cpp)
meshard_test_target(scenarios)
meshard_test_target(fails-on-last-rank)
target_link_libraries(fails-on-last-rank PRIVATE test-mpi-main)
meshard_test(jobs jobs/jobs_test.cpp)
add_dependencies(test-jobs scenarios fails-on-last-rank)
target_compile_definitions(test-jobs PRIVATE
  SCENARIOS="$<TARGET_FILE:scenarios>" FAILS_ON_LAST_RANK="$<TARGET_FILE:fails-on-last-rank>")

if(MESHARD_BUILD_EXAMPLES)
  meshard_mpi_test(gradients gpt2/gradients_test.cpp)
  target_link_libraries(test-gradients PRIVATE meshard-gpt2-model)
  meshard_test(trainer gpt2/trainer_test.cpp)
  add_dependencies(test-trainer meshard-gpt2)
  target_link_libraries(test-trainer PRIVATE nlohmann_json::nlohmann_json)
  target_compile_definitions(test-trainer PRIVATE TRAINER="$<TARGET_FILE:meshard-gpt2>")
endif()
