cmake_minimum_required(VERSION 3.22)

file(STRINGS include/meshard/version.h version REGEX "define MESHARD_VERSION_[A-Z]+ [0-9]+")
string(REGEX MATCHALL "[0-9]+" version "${version}")
list(JOIN version . version)
set(parent_has_cxx ${CMAKE_CXX_COMPILER_LOADED})
project(meshard VERSION ${version} LANGUAGES C CXX
  DESCRIPTION "Collectives, FSDP and checkpoints for programs launched with mpirun")

set(MESHARD_CUDA AUTO CACHE STRING "Build the GPU path: ON, OFF, or AUTO for where it is found")
set(MESHARD_FORTRAN AUTO CACHE STRING "Build the Fortran module: ON, OFF, or AUTO")
option(MESHARD_STATIC "Build a static library instead of a shared one" OFF)
option(MESHARD_INSTALL "Add the rules for installing and packaging" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_BUNDLE "Install copies of the libraries that meshard needs" ON)
option(MESHARD_KERNELS_ONLY "Build only the kernels' tests and benchmark, which need no MPI" OFF)
option(MESHARD_BUILD_BENCHMARKS "Build the benchmarks" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_BUILD_EXAMPLES "Build the examples, which need OpenBLAS" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_BUILD_TOOLS "Build the meshard command" ${PROJECT_IS_TOP_LEVEL})
option(MESHARD_WERROR "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "The kind of build" FORCE)
  endif()
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
  # MPI's C++ bindings are gone from the standard, and not needed.
  set(MPI_CXX_SKIP_MPICXX ON CACHE BOOL "Leave out MPI's C++ bindings")
else()
  # That setting is the parent's, so this leaves them out of meshard's own objects alone.
  add_compile_definitions(MPICH_SKIP_MPICXX OMPI_SKIP_MPICXX)
endif()
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

if(NOT MESHARD_KERNELS_ONLY)
  find_package(MPI 3.1 REQUIRED COMPONENTS C CXX)
  include(src/fortran/find.cmake)
  find_package(nlohmann_json 3.10 REQUIRED)
  find_package(PkgConfig REQUIRED)
  pkg_check_modules(xxHash REQUIRED IMPORTED_TARGET GLOBAL libxxhash>=0.8)
endif()
find_package(Threads REQUIRED)
find_package(fmt 8 REQUIRED)
find_package(hwy 1.0 REQUIRED)
include(src/cuda.cmake)

function(meshard_warnings target)
  set(for_c -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wno-sign-conversion)
  set(for_fortran -Wall -Wextra -std=f2018)
  set(for_cuda -Xcompiler=-Wall,-Wextra -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
  if(MESHARD_WERROR)
    list(APPEND for_c -Werror)
    list(APPEND for_fortran -Werror)
    list(APPEND for_cuda --Werror=all-warnings -Xptxas=--warning-as-error)
  endif()
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:C,CXX>:${for_c}>" "$<$<COMPILE_LANGUAGE:CUDA>:${for_cuda}>"
    "$<$<COMPILE_LANG_AND_ID:Fortran,GNU>:${for_fortran}>"
    # It takes the sources that a unity source includes for headers.
    $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wno-subobject-linkage>)
endfunction()

# The library is compiled in parts, so that tests can link some of them to the GPU simulator, or
# without MPI.
function(meshard_part name)
  add_library(${name} OBJECT ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
  target_compile_features(${name} PRIVATE cxx_std_20)
  target_include_directories(${name} PRIVATE
    ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE fmt::fmt)
  # Results must not depend on the compiler's choice to fuse or reorder, whatever flags a user adds.
  target_compile_options(${name} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math;-ffp-contract=off;-fno-semantic-interposition>"
    "$<$<COMPILE_LANGUAGE:CUDA>:--fmad=false;--ftz=false;--prec-div=true;--prec-sqrt=true>")
  # A parent project without a build type would get kernels that are many times slower.
  target_compile_options(${name} PRIVATE $<$<CONFIG:>:-O3>)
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
  # CMake fails on a feature of a language that the parent project has not enabled.
  if(PROJECT_IS_TOP_LEVEL OR parent_has_cxx)
    target_compile_features(${name} INTERFACE $<BUILD_INTERFACE:cxx_std_20>)
  endif()
  target_include_directories(${name} INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
  target_link_libraries(${name} PRIVATE "$<BUILD_INTERFACE:Threads::Threads;fmt::fmt;hwy::hwy>")
endfunction()

add_subdirectory(kernels)
add_subdirectory(src)
if(MESHARD_WITH_FORTRAN)
  add_subdirectory(src/fortran)
endif()
if(MESHARD_BUILD_TOOLS AND NOT MESHARD_KERNELS_ONLY)
  add_subdirectory(src/tools)
endif()
if(MESHARD_BUILD_BENCHMARKS)
  add_subdirectory(bench)
endif()
if(MESHARD_BUILD_EXAMPLES AND NOT MESHARD_KERNELS_ONLY)
  add_subdirectory(examples/c)
  add_subdirectory(examples/gpt2)
  add_subdirectory(examples/transpose)
  if(MESHARD_WITH_CUDA)
    add_subdirectory(examples/cuda_mlp)
  endif()
  if(MESHARD_WITH_FORTRAN)
    add_subdirectory(examples/fortran)
  endif()
endif()
if(MESHARD_INSTALL AND NOT MESHARD_KERNELS_ONLY)
  include(src/package/install.cmake)
endif()
if(MESHARD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
