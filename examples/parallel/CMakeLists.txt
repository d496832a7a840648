foreach(name IN ITEMS experts pipeline)
  add_executable(meshard-${name} ${name}.cpp)
  target_link_libraries(meshard-${name} PRIVATE meshard::meshard)
  # They compute next to nothing, so this only shortens the build.
  target_compile_options(meshard-${name} PRIVATE $<$<CONFIG:Release>:-O0>)
  meshard_warnings(meshard-${name})
endforeach()
