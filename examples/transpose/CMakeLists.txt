add_executable(meshard-transpose main.cpp)
target_link_libraries(meshard-transpose PRIVATE meshard::meshard)
meshard_warnings(meshard-transpose)
