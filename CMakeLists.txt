cmake_minimum_required(VERSION 3.22)
project(meshard VERSION 0.1.0 DESCRIPTION "Collectives and FSDP for programs launched with mpirun"
        LANGUAGES C CXX)

option(MESHARD_BUILD_EXAMPLES "Build meshard-gpt2, which needs OpenBLAS" ${PROJECT_IS_TOP_LEVEL})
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

# MPI's C++ bindings are gone from the standard, and not needed.
set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Leave out MPI's C++ bindings")
find_package(MPI 3.1 REQUIRED COMPONENTS CXX)
find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(hwy 1.0 REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)

function(meshard_warnings target)
  target_compile_options(${target} PRIVATE
    -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion
    $<$<BOOL:${MESHARD_WERROR}>:-Werror>)
endfunction()

add_subdirectory(src)
add_subdirectory(kernels)
if(MESHARD_BUILD_EXAMPLES)
  add_subdirectory(examples/gpt2)
endif()
if(MESHARD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
