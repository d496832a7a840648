find_package(CLI11 2 REQUIRED)

# It starts neither MPI nor a GPU, so it also runs on a login node or a laptop.
meshard_part(meshard-commands
  checkpoint_commands.cpp drawing.cpp export_command.cpp export_plan.cpp info_command.cpp
  layout_command.cpp main.cpp model_config.cpp model_shape.cpp model_tensors.cpp plan_command.cpp
  plan/activations.cpp plan/group_memory.cpp plan/memory_rows.cpp plan/pipeline_stages.cpp
  plan/report.cpp plan/report_text.cpp plan/stage_plan.cpp step_cost.cpp xdmf.cpp)
target_link_libraries(meshard-commands PRIVATE
  CLI11::CLI11 MPI::MPI_CXX nlohmann_json::nlohmann_json)
# The library does their heavy work. These files are mostly CLI11, which is slow to optimise.
target_compile_options(meshard-commands PRIVATE $<$<CONFIG:Release>:-O1>)
target_compile_definitions(meshard-commands PRIVATE
  MESHARD_BUILD="$<CONFIG>, by ${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION} for ${CMAKE_SYSTEM_PROCESSOR}")

add_executable(meshard-tool)
target_link_libraries(meshard-tool PRIVATE meshard-commands meshard-internal)
set_target_properties(meshard-tool PROPERTIES OUTPUT_NAME meshard)
