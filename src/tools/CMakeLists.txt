find_package(CLI11 2 REQUIRED)

# Without MPI or CUDA, so that it also runs on a login node or a laptop.
meshard_part(meshard-commands
  checkpoint_commands.cpp drawing.cpp
  layout_command.cpp main.cpp model_shape.cpp plan_command.cpp step_cost.cpp)
target_link_libraries(meshard-commands PRIVATE CLI11::CLI11 nlohmann_json::nlohmann_json)
target_compile_definitions(meshard-commands PRIVATE MESHARD_VERSION="${PROJECT_VERSION}")

add_executable(meshard-tool)
target_link_libraries(meshard-tool PRIVATE
  meshard-commands meshard-base meshard-offline fmt::fmt PkgConfig::xxHash Threads::Threads)
set_target_properties(meshard-tool PROPERTIES OUTPUT_NAME meshard)
