add_executable(meshard-fit fit.c)
set_target_properties(meshard-fit PROPERTIES C_STANDARD 99)
target_link_libraries(meshard-fit PRIVATE meshard::meshard)
meshard_warnings(meshard-fit)
