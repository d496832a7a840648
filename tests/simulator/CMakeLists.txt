meshard_test_code(simulator STATIC
  communicator.cpp cuda_driver.cpp cuda_runtime.cpp graphs.cpp kernel.cpp mailbox.cpp memory.cpp
  nccl_operations.cpp nccl_setup.cpp peer_memory.cpp state.cpp streams.cpp)
target_link_libraries(simulator PUBLIC meshard-cuda-headers Threads::Threads)
set_target_properties(simulator PROPERTIES POSITION_INDEPENDENT_CODE ON)
# Optimised more than other test code, since it runs every thread of every simulated kernel.
target_compile_options(simulator PRIVATE $<$<CONFIG:Release>:-O1>)

# The kernels' own sources, as C++, over the twin of their primitives.
get_target_property(kernels meshard-cuda-kernels SOURCES)
list(TRANSFORM kernels PREPEND ${PROJECT_SOURCE_DIR}/kernels/)
set_source_files_properties(${kernels} PROPERTIES LANGUAGE CXX)
meshard_part(simulated-kernels ${kernels})
target_include_directories(simulated-kernels BEFORE PRIVATE twin ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(simulated-kernels PRIVATE $<$<CONFIG:Release>:-O1>)
target_link_libraries(simulated-kernels PRIVATE meshard-cuda-headers)

# Otherwise the very objects of the real library.
meshard_library(meshard-simulated STATIC
  PARTS ${MESHARD_LOCAL_PARTS} ${MESHARD_DISTRIBUTED_PARTS} meshard-nccl meshard-nccl-registration simulated-kernels)
target_link_libraries(meshard-simulated PUBLIC MPI::MPI_CXX simulator PRIVATE PkgConfig::xxHash PkgConfig::hwloc)
