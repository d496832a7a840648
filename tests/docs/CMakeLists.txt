# Compiles the code in the manual. A C++ block becomes the body of a function among the names in
# surroundings.hpp, unless it has a main. C and Fortran blocks are whole programs.

file(GLOB pages CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/*.md ${PROJECT_SOURCE_DIR}/docs/*.md)
if(NOT MESHARD_WITH_CUDA)
  list(FILTER pages EXCLUDE REGEX /gpus.md$)
endif()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${pages})

function(write_if_changed name text)
  set(path ${CMAKE_CURRENT_BINARY_DIR}/${name})
  file(WRITE ${path}.new "${text}")
  file(COPY_FILE ${path}.new ${path} ONLY_IF_DIFFERENT)
  target_sources(manual-code PRIVATE ${path})
endfunction()

add_library(manual-code OBJECT)
set_target_properties(manual-code PROPERTIES UNITY_BUILD OFF EXPORT_COMPILE_COMMANDS OFF C_STANDARD 99)
target_include_directories(manual-code PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(manual-code PRIVATE meshard
  $<TARGET_NAME_IF_EXISTS:meshard-fortran> $<TARGET_NAME_IF_EXISTS:meshard-cuda-headers>)
target_compile_options(manual-code PRIVATE -O0 $<$<COMPILE_LANGUAGE:C>:-Wall;-Werror>)

set(includes "#include \"surroundings.hpp\"\n")
set(functions "")
set(number 0)
foreach(page IN LISTS pages)
  file(READ ${page} rest)
  while(rest MATCHES "\n```(cpp|c|fortran)\n([^`]*)```(.*)")
    set(language ${CMAKE_MATCH_1})
    set(code "${CMAKE_MATCH_2}")
    set(rest "${CMAKE_MATCH_3}")
    math(EXPR number "${number} + 1")
    if(language STREQUAL c)
      write_if_changed(block${number}.c "${code}")
    elseif(language STREQUAL cpp)
      string(REGEX MATCHALL "#include [^ \n]+\n?" own_includes "${code}")
      list(JOIN own_includes "\n" own_includes)
      string(APPEND includes "${own_includes}\n")
      string(REGEX REPLACE "#include [^\n]*" "" code "#line 1 \"${page}, in a block\"\n${code}")
      if(NOT code MATCHES "int main")
        set(code "void body() {\n${code}}")
      endif()
      string(APPEND functions "namespace manual::block${number} {\n${code}\n}\n")
    elseif(MESHARD_WITH_FORTRAN)
      write_if_changed(block${number}.f90 "${code}")
    endif()
  endwhile()
endforeach()
if(NOT functions)
  message(FATAL_ERROR "No C++ block was found in the manual.")
endif()
write_if_changed(blocks.cpp "${includes}${functions}")

# It reads only sources, so it needs no Fortran compiler.
meshard_register(fortran-reference COMMAND ${CMAKE_COMMAND}
  -DPAGE=${PROJECT_SOURCE_DIR}/docs/fortran-reference.md -DSOURCES=${PROJECT_SOURCE_DIR}/src/fortran
  -P ${CMAKE_CURRENT_SOURCE_DIR}/fortran_reference.cmake)
