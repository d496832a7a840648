set(simd_sources host/adamw.cpp host/cast.cpp host/norm.cpp host/reduce.cpp)
target_sources(meshard PRIVATE ${simd_sources} launch.cpp public_cast.cpp)

# Highway has each of these include itself, once for every SIMD target.
set_source_files_properties(${simd_sources} TARGET_DIRECTORY meshard
  PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
