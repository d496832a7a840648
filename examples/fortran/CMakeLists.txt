add_executable(meshard-heat heat.f90)
target_link_libraries(meshard-heat PRIVATE meshard::fortran)
meshard_warnings(meshard-heat)

add_executable(meshard-particles particles.f90)
target_link_libraries(meshard-particles PRIVATE meshard::fortran)
meshard_warnings(meshard-particles)
