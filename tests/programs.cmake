# How tests are compiled, linked and given to ctest. Their code is compiled once, apart from any
# meshard, so that it can be linked both to the real one and to the one on the GPU simulator.

# Open MPI refuses root and more ranks than cores unless told, and needs no ssh here.
# It also waits a second between signals when it ends a job, which the fault tests can spare.
# MPI chooses its own transports. If that is TCP, it must stay on the loopback interface.
set(test_environment
  OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1
  OMPI_MCA_rmaps_base_oversubscribe=1 PRTE_MCA_rmaps_default_mapping_policy=:oversubscribe
  OMPI_MCA_plm=^rsh OMPI_MCA_odls_base_sigkill_timeout=0 OMPI_MCA_btl_tcp_if_include=lo)

set(test_rank_counts 1 2 3 4 6)
# gpu_steps.cmake runs these in the simulator on four ranks, with sums through peer memory.
set(suites_on_peer_memory allocations capi checkpoint collectives cuda fsdp gpt2 tensor)
set(MESHARD_TEST_SEEDS 1 2 3 CACHE STRING "The seeds for random calls, and for the GPU simulator")
option(MESHARD_TEST_ALL_SEEDS "Run all tests with every seed at every rank count" OFF)
# The simulator behaves as these versions of NCCL, by the seed: the oldest that the manual
# recommends, the newest, and the first whose windows are used by default.
set(simulated_nccl_versions 22809 23207 22907)

# Takes the arguments of add_library.
function(meshard_test_code target)
  add_library(${target} ${ARGN})
  target_compile_features(${target} PRIVATE cxx_std_20)
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR}/tests
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE GTest::gtest fmt::fmt
    $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX> $<TARGET_NAME_IF_EXISTS:meshard-cuda-headers>)
  target_compile_definitions(${target} PRIVATE MPIEXEC="${MPIEXEC_EXECUTABLE}")
  # Tests take longer to compile than to run. Their references must not fuse operations.
  target_compile_options(${target} PRIVATE $<$<CONFIG:Release>:-Og> -ffp-contract=off)
  meshard_warnings(${target})
endfunction()

# Takes what to link: libraries, and the objects of other targets.
function(meshard_test_program target)
  set(objects ${ARGN})
  list(FILTER objects INCLUDE REGEX TARGET_OBJECTS)
  list(FILTER ARGN EXCLUDE REGEX TARGET_OBJECTS)
  add_executable(${target} ${objects})
  target_link_libraries(${target} PRIVATE ${ARGN})
  set_target_properties(${target} PROPERTIES
    LINKER_LANGUAGE CXX RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
endfunction()

function(meshard_register name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "COMMAND;ENVIRONMENT")
  add_test(NAME ${name} COMMAND ${arg_COMMAND})
  # Open MPI 4's launchers race to make and remove a folder that they share.
  set(own_folder ${PROJECT_BINARY_DIR}/tests/mpi/${name})
  file(MAKE_DIRECTORY ${own_folder})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600
    ENVIRONMENT "${test_environment};OMPI_MCA_orte_tmpdir_base=${own_folder};${arg_ENVIRONMENT}")
endfunction()

# A GoogleTest program that runs as one process. Takes its sources, and after LINK what else it needs.
function(meshard_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "LINK")
  meshard_test_code(${name}-tests OBJECT ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}-tests PRIVATE ${arg_LINK})
  meshard_test_program(test-${name}
    ${name}-tests ${arg_LINK} test-support meshard-internal GTest::gtest_main)
  meshard_register(${name} COMMAND test-${name} --gtest_brief=1)
endfunction()

# Takes pairs of a macro and a program, whose path such a test then finds in the macro.
function(meshard_test_runs name)
  # The work is done in those programs.
  target_compile_options(${name}-tests PRIVATE $<$<CONFIG:Release>:-O0>)
  while(ARGN)
    list(POP_FRONT ARGN macro program)
    target_compile_definitions(${name}-tests PRIVATE ${macro}="$<TARGET_FILE:${program}>")
    add_dependencies(test-${name} ${program})
  endwhile()
endfunction()

function(meshard_register_seed name ranks seed)
  math(EXPR turn "(${seed} + 2) % 3")
  list(GET simulated_nccl_versions ${turn} nccl)
  meshard_register(${name}-np${ranks}-seed${seed}
    COMMAND ${MPIEXEC_EXECUTABLE} -n ${ranks} $<TARGET_FILE:test-${name}> --gtest_brief=1 ${ARGN}
    ENVIRONMENT TEST_SEED=${seed} TEST_SIMULATED_NCCL=${nccl})
endfunction()

# Runs test-<name> at each rank count, which take the seeds in turn, and once more below
# MPI_THREAD_MULTIPLE. That leaves out the placements whose calls make no use of MPI's thread level.
function(meshard_register_ranks name seeds)
  set(rank_counts ${test_rank_counts})
  if(name MATCHES "^(.*)-simulated$" AND CMAKE_MATCH_1 IN_LIST suites_on_peer_memory
      AND MESHARD_BUILD_EXAMPLES AND NOT MESHARD_TEST_ALL_SEEDS)
    list(REMOVE_ITEM rank_counts 4)
  endif()
  foreach(ranks IN LISTS rank_counts)
    list(POP_FRONT seeds seed)
    meshard_register_seed(${name} ${ranks} ${seed})
    if(MESHARD_TEST_ALL_SEEDS)
      foreach(other IN LISTS seeds)
        meshard_register_seed(${name} ${ranks} ${other})
      endforeach()
    endif()
    list(APPEND seeds ${seed})
  endforeach()
  meshard_register(${name}-np3-plain-init
    COMMAND ${MPIEXEC_EXECUTABLE} -n 3 $<TARGET_FILE:test-${name}> --gtest_brief=1
      --gtest_filter=-*/SmallChunks:*/NoSingleCopy:*/LeastStaging:*/NoThread
    ENVIRONMENT TEST_PLAIN_MPI_INIT=1)
endfunction()

# One that runs under mpirun: on the HOST, in the SIMULATOR, or both.
# The simulator takes the seeds, and so does the host for a suite that has RANDOM tests.
function(meshard_mpi_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "HOST;SIMULATOR;RANDOM" "" "LINK")
  meshard_test_code(${name}-tests OBJECT ${arg_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}-tests PRIVATE ${arg_LINK})
  set(parts ${name}-tests ${arg_LINK} test-mpi-main test-support)
  if(arg_HOST)
    meshard_test_program(test-${name} ${parts} test-machine-real meshard-internal)
  endif()
  if(arg_HOST AND arg_RANDOM)
    meshard_register_ranks(${name} "${MESHARD_TEST_SEEDS}")
  elseif(arg_HOST)
    meshard_register_ranks(${name} 1)
  endif()
  if(arg_SIMULATOR AND MESHARD_WITH_CUDA)
    meshard_test_program(test-${name}-simulated ${parts} test-machine-simulated meshard-simulated)
    meshard_register_ranks(${name}-simulated "${MESHARD_TEST_SEEDS}")
  endif()
endfunction()
