add_executable(meshard-heat heat.f90)
target_link_libraries(meshard-heat PRIVATE meshard::fortran)
meshard_warnings(meshard-heat)
