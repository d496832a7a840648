# The extension meshard._core, with the whole library linked in. pyproject.toml builds it.

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

nanobind_add_module(meshard-python NOMINSIZE NB_SUPPRESS_WARNINGS
  src/array.cpp
  src/caller.cpp
  src/checkpoint.cpp
  src/context.cpp
  src/fsdp.cpp
  src/gil.cpp
  src/group.cpp
  src/mesh.cpp
  src/module.cpp
  src/optimizer.cpp
  src/process.cpp
  src/request.cpp
  src/state_dict.cpp
  src/tensor.cpp
  src/view.cpp
)
target_compile_features(meshard-python PRIVATE cxx_std_20)
target_include_directories(meshard-python PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_compile_definitions(meshard-python PRIVATE MESHARD_BUILT_MPIEXEC="${MPIEXEC_EXECUTABLE}")
target_link_libraries(meshard-python PRIVATE meshard-internal fmt::fmt ${CMAKE_DL_LIBS})
# It exports nothing of meshard or CUDA, so it never meets another copy in the process. MPI and the
# exit handlers call into it, so it must stay loaded.
target_link_options(meshard-python PRIVATE "LINKER:--exclude-libs,ALL" "LINKER:-z,nodelete")
meshard_warnings(meshard-python)

set(package ${CMAKE_CURRENT_BINARY_DIR}/meshard)
set_target_properties(meshard-python PROPERTIES
  OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package} UNITY_BUILD_BATCH_SIZE 0
  INSTALL_RPATH_USE_LINK_PATH ON)

# The stub is made by importing the extension. This file hides any meshard that is installed.
file(WRITE ${package}/__init__.py "")
nanobind_add_stub(meshard-python-stub MODULE meshard._core OUTPUT ${package}/_core.pyi
  INCLUDE_PRIVATE PYTHON_PATH ${CMAKE_CURRENT_BINARY_DIR} DEPENDS meshard-python)

install(TARGETS meshard-python LIBRARY DESTINATION meshard COMPONENT python EXCLUDE_FROM_ALL)
install(FILES ${package}/_core.pyi DESTINATION meshard COMPONENT python EXCLUDE_FROM_ALL)
install(FILES _meshard_torch_plugin.py DESTINATION . COMPONENT python EXCLUDE_FROM_ALL)

# The same extension on the GPU simulator, for ci/wheel.
if(TARGET meshard-simulated)
  set(simulated_package ${CMAKE_CURRENT_BINARY_DIR}/simulated/meshard)
  add_library(meshard-python-simulated MODULE EXCLUDE_FROM_ALL $<TARGET_OBJECTS:meshard-python>)
  target_link_libraries(meshard-python-simulated PRIVATE meshard-simulated nanobind-static)
  set_target_properties(meshard-python-simulated PROPERTIES
    PREFIX "" OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${simulated_package} LINKER_LANGUAGE CXX)
  add_dependencies(meshard-python-simulated meshard-python)
endif()
