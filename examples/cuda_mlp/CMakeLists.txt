if(NOT TARGET CUDA::cublas)
  message(NOTICE "meshard-cuda-mlp is left out, because the CUDA Toolkit has no cuBLAS.")
  return()
endif()

add_library(meshard-cuda-mlp-kernels STATIC relu.cu)
meshard_warnings(meshard-cuda-mlp-kernels)

add_executable(meshard-cuda-mlp main.cpp)
target_link_libraries(meshard-cuda-mlp PRIVATE
  meshard::meshard meshard-cuda-mlp-kernels CUDA::cublas CUDA::cudart_static)
meshard_warnings(meshard-cuda-mlp)
