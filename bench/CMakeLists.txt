find_package(benchmark QUIET)
if(NOT benchmark_FOUND)
  message(NOTICE "meshard-gpu-microbench is left out, because Google Benchmark was not found.")
  return()
endif()

add_executable(meshard-gpu-microbench gpu_kernels.cpp)
target_include_directories(meshard-gpu-microbench PRIVATE
  ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_link_libraries(meshard-gpu-microbench PRIVATE meshard-local benchmark::benchmark fmt::fmt)
target_compile_options(meshard-gpu-microbench PRIVATE -ffp-contract=off)
meshard_warnings(meshard-gpu-microbench)
