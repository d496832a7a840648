add_library(meshard
  core/dtype.cpp
  core/fail.cpp
  core/settings.cpp
  core/shape.cpp
  core/text.cpp
  core/views.cpp
  layout/boxes.cpp
  layout/mesh_shape.cpp
  device/handles.cpp
  device/host/engine.cpp
  device/host/host_device.cpp
  device/host/host_stream.cpp
  device/host/task_queue.cpp
  comm/call.cpp
  comm/context.cpp
  comm/group.cpp
  comm/group_state.cpp
  comm/host/algorithms.cpp
  comm/host/host_transport.cpp
  comm/host/rounds.cpp
  comm/host/routine.cpp
  comm/host/summation.cpp
  comm/members.cpp
  comm/mesh.cpp
  comm/mpi/communicators.cpp
  comm/mpi/failure_board.cpp
  comm/mpi/mpi_wire.cpp
  comm/mpi/setup_channel.cpp
  comm/mpi/topology.cpp
  comm/runtime.cpp
  comm/shm/pool.cpp
  comm/shm/shm_wire.cpp
  comm/shm/windows.cpp
  checkpoint/catalog.cpp
  checkpoint/file.cpp
  checkpoint/load.cpp
  checkpoint/safetensors.cpp
  checkpoint/state_dict.cpp
  fsdp/adamw.cpp
  fsdp/blueprint.cpp
  fsdp/fsdp.cpp
  fsdp/gatherer.cpp
  fsdp/model.cpp
  fsdp/plan.cpp
  fsdp/reducer.cpp
  fsdp/unit.cpp
)
add_library(meshard::meshard ALIAS meshard)

set_target_properties(meshard PROPERTIES POSITION_INDEPENDENT_CODE ON)
target_compile_features(meshard PUBLIC cxx_std_20)
target_include_directories(meshard
  PUBLIC ${PROJECT_SOURCE_DIR}/include
  PRIVATE ${PROJECT_SOURCE_DIR}/src ${PROJECT_SOURCE_DIR})
target_link_libraries(meshard
  PUBLIC MPI::MPI_CXX
  PRIVATE Threads::Threads fmt::fmt hwy::hwy nlohmann_json::nlohmann_json)
# Results must not depend on the compiler's choice to fuse or reorder, whatever flags a user adds.
target_compile_options(meshard PRIVATE -fno-fast-math -ffp-contract=off -fno-semantic-interposition)
meshard_warnings(meshard)
