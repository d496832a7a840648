cmake_minimum_required(VERSION 3.22)
project(meshard VERSION 0.1.0 DESCRIPTION "Collectives and FSDP for programs launched with mpirun"
        LANGUAGES C CXX)

set(MESHARD_CUDA AUTO CACHE STRING "Build the GPU path: ON, OFF, or AUTO for where it is found")
option(MESHARD_KERNELS_ONLY "Build only the kernels' tests and benchmark, which need no MPI" OFF)
option(MESHARD_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_BUILD_EXAMPLES "Build the examples, which need OpenBLAS" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endif()
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(NOT MESHARD_KERNELS_ONLY)
  # MPI's C++ bindings are gone from the standard, and not needed.
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Leave out MPI's C++ bindings")
  find_package(MPI 3.1 REQUIRED COMPONENTS CXX)
  find_package(nlohmann_json 3.10 REQUIRED)
endif()
find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(hwy 1.0 REQUIRED)
include(src/cuda.cmake)

function(meshard_warnings target)
  set(for_cxx -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
  set(for_cuda -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(MESHARD_WERROR)
    list(APPEND for_cxx -Werror)
    list(APPEND for_cuda --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:${for_cxx}>" "$<$<COMPILE_LANGUAGE:CUDA>:${for_cuda}>")
endfunction()

# The library is compiled in parts, so that tests can link some of them to the GPU simulator, or
# without MPI.
function(meshard_part name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_include_directories(${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE fmt::fmt)
  # Results must not depend on the compiler's choice to fuse or reorder, whatever flags a user adds.
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math;-ffp-contract=off;-fno-semantic-interposition>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=false;--prec-div=true;--prec-sqrt=true>")
  if(CMAKE_VERSION VERSION_LESS 3.25.2)
    # It does not know that nvcc has C++20.
    target_compile_options(${name} PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20>)
  elseif(MESHARD_WITH_CUDA)
    target_compile_features(${name} PRIVATE cuda_std_20)
  endif()
  meshard_warnings(${name})
endfunction()

# A library of such parts.
function(meshard_library name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "PARTS")
  list(TRANSFORM arg_PARTS REPLACE ".+" "$<TARGET_OBJECTS:\\0>")
  add_library(${name} ${arg_UNPARSED_ARGUMENTS} ${arg_PARTS})
  set_target_properties(${name} PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY None)
  target_compile_features(${name} PUBLIC cxx_std_20)
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/include)
  target_link_libraries(${name} PRIVATE Threads::Threads fmt::fmt hwy::hwy)
endfunction()

add_subdirectory(kernels)
add_subdirectory(src)
if(MESHARD_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(MESHARD_BUILD_EXAMPLES AND NOT MESHARD_KERNELS_ONLY)
  add_subdirectory(examples/gpt2)
  if(MESHARD_WITH_CUDA)
    add_subdirectory(examples/cuda_mlp)
  endif()
endif()
if(MESHARD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
