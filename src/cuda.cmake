# Finds nvcc, the CUDA runtime and NCCL, and sets MESHARD_WITH_CUDA.

set(MESHARD_WITH_CUDA OFF)
if(NOT MESHARD_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.0 QUIET)
set(nccl_hints ${NCCL_ROOT} $ENV{NCCL_ROOT} $ENV{NCCL_HOME})
find_path(NCCL_INCLUDE_DIR nccl.h
  HINTS ${nccl_hints} ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
  HINTS ${nccl_hints} ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib lib64)

set(lack "")
if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(lack "no CUDA Toolkit 12 or newer was found (set CUDAToolkit_ROOT)")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(lack "no NCCL was found (set NCCL_ROOT)")
else()
  include(CheckLanguage)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  check_language(CUDA)
  if(NOT CMAKE_CUDA_COMPILER)
    set(lack "nvcc does not work with this C++ compiler or GPU (see CUDAHOSTCXX and CUDAARCHS)")
  endif()
endif()
if(lack AND MESHARD_CUDA STREQUAL "AUTO")
  message(NOTICE "meshard is built for the host only, because ${lack}.")
  return()
elseif(lack)
  message(FATAL_ERROR "MESHARD_CUDA is on, but ${lack}.")
endif()

# The last one also gets PTX, for GPUs that are newer.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  if(CUDAToolkit_VERSION VERSION_GREATER_EQUAL 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
endif()
enable_language(CUDA)
set(CMAKE_CUDA_EXTENSIONS OFF)
set(MESHARD_WITH_CUDA ON)

# Headers apart from libraries, because the simulator links in place of those.
add_library(meshard-cuda-headers INTERFACE)
target_include_directories(meshard-cuda-headers SYSTEM INTERFACE
  ${NCCL_INCLUDE_DIR} ${CUDAToolkit_INCLUDE_DIRS})
