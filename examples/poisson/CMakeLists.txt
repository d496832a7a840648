find_package(CLI11 2 REQUIRED)
add_executable(meshard-poisson main.cpp)
target_link_libraries(meshard-poisson PRIVATE meshard::meshard CLI11::CLI11)
# A fused multiply-add in only the vectorised part of a loop would make the bits depend on the mesh.
target_compile_options(meshard-poisson PRIVATE -ffp-contract=off)
meshard_warnings(meshard-poisson)
