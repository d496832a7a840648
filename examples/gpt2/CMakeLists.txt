find_package(CLI11 2 REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(OpenBLAS REQUIRED IMPORTED_TARGET openblas)

set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS text.txt)
file(READ text.txt BUILTIN_TEXT)
configure_file(builtin_text.hpp.in builtin_text.hpp @ONLY)

# All but the command line is a library, so that tests can look at the model's gradients.
add_library(meshard-gpt2-model STATIC
  config.cpp functions.cpp input_file.cpp layers.cpp matrix.cpp model.cpp token_file.cpp
  tokens.cpp weights.cpp)
target_include_directories(meshard-gpt2-model
  PUBLIC ${CMAKE_CURRENT_SOURCE_DIR}
  PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(meshard-gpt2-model
  PUBLIC meshard::meshard fmt::fmt
  PRIVATE PkgConfig::OpenBLAS nlohmann_json::nlohmann_json)
# Without traps to keep, GCC vectorises loops that compare floats. No result changes.
target_compile_options(meshard-gpt2-model PRIVATE -fno-trapping-math)
# Also where the rest of a release build is optimised less, as in ci/demo.
target_compile_options(meshard-gpt2-model PRIVATE $<$<CONFIG:Release>:-O3>)
meshard_warnings(meshard-gpt2-model)

add_executable(meshard-gpt2 checkpoints.cpp main.cpp optimizers.cpp options.cpp report.cpp)
target_link_libraries(meshard-gpt2 PRIVATE meshard-gpt2-model CLI11::CLI11)
# The model does the arithmetic. These files are mostly CLI11, which is slow to optimise.
target_compile_options(meshard-gpt2 PRIVATE $<$<CONFIG:Release>:-O1>)
meshard_warnings(meshard-gpt2)
