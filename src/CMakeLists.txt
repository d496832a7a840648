meshard_part(meshard-base
  core/dtype.cpp
  core/exit_status.cpp
  core/fail.cpp
  core/log.cpp
  core/machine.cpp
  core/printable.cpp
  core/rank_set.cpp
  core/settings.cpp
  core/shape.cpp
  core/text.cpp
  core/trace.cpp
  core/version.cpp
  core/views.cpp
  layout/boxes.cpp
  layout/distribution.cpp
  layout/exchange.cpp
  layout/layout.cpp
  layout/mesh_shape.cpp
  layout/transfer.cpp
  device/handles.cpp
  device/host/engine.cpp
  device/host/host_device.cpp
  device/host/host_stream.cpp
  device/host/task_queue.cpp
)
target_compile_definitions(meshard-base PRIVATE MESHARD_VERSION="${PROJECT_VERSION}")
set(local_parts meshard-base meshard-host-kernels)

if(MESHARD_WITH_CUDA)
  meshard_part(meshard-cuda-device
    device/cuda/cuda_device.cpp
    device/cuda/cuda_memory.cpp
    device/cuda/cuda_stream.cpp
    device/cuda/gpu_choice.cpp
  )
  target_link_libraries(meshard-cuda-device PRIVATE meshard-cuda-headers)
  list(APPEND local_parts meshard-cuda-device meshard-cuda-launcher)
  set(gpu_kernels meshard-cuda-kernels)
else()
  set(gpu_kernels meshard-without-cuda)
endif()

# All that needs no MPI, for the kernels' tests and benchmark.
meshard_library(meshard-local STATIC EXCLUDE_FROM_ALL PARTS ${local_parts} ${gpu_kernels})
target_link_libraries(meshard-local PUBLIC $<TARGET_NAME_IF_EXISTS:CUDA::cudart_static>)
set(MESHARD_LOCAL_PARTS ${local_parts} PARENT_SCOPE)

if(MESHARD_KERNELS_ONLY)
  return()
endif()

# What the meshard command needs too, without MPI.
meshard_part(meshard-offline
  checkpoint/files/blocks.cpp
  checkpoint/files/catalog.cpp
  checkpoint/files/checksum.cpp
  checkpoint/files/disk.cpp
  checkpoint/files/file.cpp
  checkpoint/files/folder.cpp
  checkpoint/files/json_file.cpp
  checkpoint/files/manifest.cpp
  checkpoint/files/plain_folder.cpp
  checkpoint/files/progress_line.cpp
  checkpoint/files/safetensors.cpp
  checkpoint/files/steps.cpp
  checkpoint/files/torch_shards.cpp
  checkpoint/files/verify.cpp
  core/trace_json.cpp
  fsdp/blueprint.cpp
  fsdp/gather_schedule.cpp
  fsdp/plan.cpp
  fsdp/roles.cpp
)
target_link_libraries(meshard-offline PRIVATE nlohmann_json::nlohmann_json PkgConfig::xxHash)
include(CheckLibraryExists)
check_library_exists("${xxHash_LINK_LIBRARIES}" XXH3_64bits_update_dispatch "" MESHARD_XXH_DISPATCHES)
if(MESHARD_XXH_DISPATCHES AND EXISTS ${xxHash_INCLUDEDIR}/xxh_x86dispatch.h)
  target_compile_definitions(meshard-offline PRIVATE MESHARD_XXH_DISPATCH)
endif()

# A short call passes through all of these. As one source they inline, which takes a tenth off it.
meshard_part(meshard-calls
  comm/arguments.cpp
  comm/call.cpp
  comm/group.cpp
  comm/group_state.cpp
  comm/host/host_transport.cpp
  comm/host/messenger.cpp
  comm/host/node_collectives.cpp
  comm/host/node_moves.cpp
  comm/host/node_reductions.cpp
  comm/host/rounds.cpp
  comm/host/routine.cpp
  comm/shm/shm_pipe.cpp
  comm/shm/shm_wire.cpp
  comm/watch/recorder.cpp
)
set_target_properties(meshard-calls PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(meshard-calls PRIVATE MPI::MPI_CXX)

meshard_part(meshard-distributed
  comm/company.cpp
  comm/context.cpp
  comm/disagreement.cpp
  comm/host/crossings.cpp
  comm/host/messages.cpp
  comm/host/opening.cpp
  comm/host/pipeline.cpp
  comm/launch_check.cpp
  comm/members.cpp
  comm/mesh.cpp
  comm/mpi/communicators.cpp
  comm/mpi/mpi_pipe.cpp
  comm/mpi/mpi_wire.cpp
  comm/mpi/setup_channel.cpp
  comm/mpi/topology.cpp
  comm/mpi/waiter.cpp
  comm/routes.cpp
  comm/runtime.cpp
  comm/runtime_end.cpp
  comm/shm/loans.cpp
  comm/shm/pool.cpp
  comm/shm/single_copy.cpp
  comm/shm/window_teardown.cpp
  comm/shm/windows.cpp
  comm/trace_range.cpp
  comm/watch/diagnosis.cpp
  comm/watch/failure_board.cpp
  comm/watch/lateness.cpp
  comm/watch/operation.cpp
  comm/watch/output_files.cpp
  comm/watch/post.cpp
  comm/watch/refusals.cpp
  comm/watch/roll.cpp
  comm/watch/roll_call.cpp
  comm/watch/timeline.cpp
  comm/watch/watch.cpp
  tensor/dist_tensor.cpp
  tensor/fill.cpp
  tensor/mover_plan.cpp
  tensor/mover_run.cpp
  tensor/packing.cpp
  tensor/patch.cpp
  tensor/redistribution.cpp
  tensor/tensor_state.cpp
  tensor/whole.cpp
  checkpoint/background_save.cpp
  checkpoint/background_writer.cpp
  checkpoint/block_traffic.cpp
  checkpoint/file_source.cpp
  checkpoint/files/draft.cpp
  checkpoint/files/file_plan.cpp
  checkpoint/holding.cpp
  checkpoint/inventory.cpp
  checkpoint/load.cpp
  checkpoint/load_plan.cpp
  checkpoint/notes.cpp
  checkpoint/replicas.cpp
  checkpoint/save.cpp
  checkpoint/series.cpp
  checkpoint/shard_copy.cpp
  checkpoint/shares.cpp
  checkpoint/source.cpp
  checkpoint/state_dict.cpp
  checkpoint/whole_copy.cpp
  fsdp/clipper.cpp
  fsdp/fsdp.cpp
  fsdp/gatherer.cpp
  fsdp/grad_check.cpp
  fsdp/grad_norm.cpp
  fsdp/joint_norm.cpp
  fsdp/loss_scaler.cpp
  fsdp/model.cpp
  fsdp/model_list.cpp
  fsdp/optimizer.cpp
  fsdp/param.cpp
  fsdp/pass_tensors.cpp
  fsdp/reducer.cpp
  fsdp/shard_sums.cpp
  fsdp/shards.cpp
  fsdp/shared_grad.cpp
  fsdp/skipped_steps.cpp
  fsdp/sum_shared_grad.cpp
  fsdp/unit.cpp
  fsdp/update_rules.cpp
)
target_link_libraries(meshard-distributed PRIVATE MPI::MPI_CXX nlohmann_json::nlohmann_json)

meshard_part(meshard-capi
  capi/arguments.cpp
  capi/boundary.cpp
  capi/checkpoint.cpp
  capi/collectives.cpp
  capi/context.cpp
  capi/fsdp.cpp
  capi/optimizer.cpp
  capi/streams.cpp
  capi/tensor.cpp
)
set_target_properties(meshard-capi PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(meshard-capi PRIVATE MPI::MPI_CXX)

set(distributed_parts meshard-offline meshard-calls meshard-distributed meshard-capi)
set(MESHARD_DISTRIBUTED_PARTS ${distributed_parts} PARENT_SCOPE)

if(MESHARD_WITH_CUDA)
  meshard_part(meshard-nccl
    comm/nccl/arenas.cpp
    comm/nccl/comparisons.cpp
    comm/nccl/fleet.cpp
    comm/nccl/fleet_watchdog.cpp
    comm/nccl/interop.cpp
    comm/nccl/launches.cpp
    comm/nccl/moves.cpp
    comm/nccl/native.cpp
    comm/nccl/nccl_backend.cpp
    comm/nccl/nccl_transport.cpp
    comm/nccl/ordered.cpp
    comm/nccl/registration.cpp
    comm/watch/hang_monitor.cpp
  )
  target_link_libraries(meshard-nccl PRIVATE MPI::MPI_CXX meshard-cuda-headers)
  set(gpu_parts ${gpu_kernels} meshard-nccl)
  set(gpu_libraries CUDA::cudart_static ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
else()
  meshard_part(meshard-without-nccl comm/without_nccl.cpp)
  target_link_libraries(meshard-without-nccl PRIVATE MPI::MPI_CXX)
  set(gpu_parts ${gpu_kernels} meshard-without-nccl)
  set(gpu_libraries "")
endif()

function(meshard_whole name)
  meshard_library(${name} ${ARGN} PARTS ${local_parts} ${distributed_parts} ${gpu_parts})
  target_link_libraries(${name} PUBLIC $<BUILD_INTERFACE:MPI::MPI_CXX>
    PRIVATE "$<BUILD_INTERFACE:PkgConfig::xxHash;${gpu_libraries}>")
endfunction()

# For the tools, benchmarks and tests, which use more than the public API.
meshard_whole(meshard-internal STATIC EXCLUDE_FROM_ALL)

if(MESHARD_STATIC)
  meshard_whole(meshard STATIC)
else()
  meshard_whole(meshard SHARED)
  set(exports ${CMAKE_CURRENT_BINARY_DIR}/exports.map)
  configure_file(package/exports.map.in ${exports} @ONLY)
  set_target_properties(meshard PROPERTIES
    VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR} LINK_DEPENDS ${exports})
  target_link_options(meshard PRIVATE "LINKER:--version-script=${exports}")
  # MPI_Finalize calls into the library, which a dlclose must therefore leave loaded.
  target_link_options(meshard PRIVATE "LINKER:-z,nodelete")
endif()
add_library(meshard::meshard ALIAS meshard)
