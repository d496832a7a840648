set(simd_sources
  host/box_copy.cpp host/cast.cpp host/exact_sum.cpp host/finite.cpp host/float8.cpp host/norm.cpp
  host/quantize.cpp host/random.cpp host/reduce.cpp host/update.cpp)
meshard_part(meshard-host-kernels ${simd_sources} host/launcher.cpp
  box_copy.cpp exact_sum.cpp identity.cpp public_cast.cpp)
target_link_libraries(meshard-host-kernels PRIVATE hwy::hwy)
# Highway compiles every kernel once for each instruction set. Leaving out SSSE3 shortens the build,
# and only x86 processors that lack SSE4.2 or AES-NI would use it: they run the scalar kernels.
target_compile_definitions(meshard-host-kernels PRIVATE HWY_DISABLED_TARGETS=HWY_SSSE3)
# Also where the rest of a release build is optimised less, as in ci/demo.
target_compile_options(meshard-host-kernels PRIVATE $<$<CONFIG:Release>:-O3>)
if(MESHARD_NATIVE)
  target_compile_options(meshard-host-kernels PRIVATE -march=native)
  target_compile_definitions(meshard-host-kernels PRIVATE HWY_COMPILE_ONLY_STATIC)
endif()

# Highway has each of these include itself, once for every SIMD target.
set_source_files_properties(${simd_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# Or square roots and comparisons keep their plain loops from being vectorised. No result changes.
set_source_files_properties(host/float8.cpp host/random.cpp host/update.cpp PROPERTIES
  COMPILE_OPTIONS "-fno-math-errno;-fno-trapping-math")

if(MESHARD_WITH_CUDA)
  meshard_part(meshard-cuda-kernels
    cuda/barrier.cu cuda/box_copy.cu cuda/cast.cu cuda/exact_sum.cu cuda/grad_check.cu
    cuda/norm.cu cuda/quantize.cu cuda/random.cu cuda/reduce.cu cuda/scan.cu cuda/update.cu)
  meshard_part(meshard-cuda-launcher cuda/launcher.cpp cuda/loading.cpp)
  target_link_libraries(meshard-cuda-launcher PRIVATE meshard-cuda-headers)
else()
  meshard_part(meshard-without-cuda without_cuda.cpp)
endif()
