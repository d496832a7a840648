meshard_part(meshard-base
  core/cpu_quota.cpp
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
  core/thread_index.cpp
  core/trace.cpp
  core/version.cpp
  core/views.cpp
  layout/aliasing.cpp
  layout/boxes.cpp
  layout/distribution.cpp
  layout/exchange.cpp
  layout/grid.cpp
  layout/halo.cpp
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
    device/cuda/cuda_graph.cpp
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
  checkpoint/files/npy.cpp
  checkpoint/files/plain_folder.cpp
  checkpoint/files/progress_line.cpp
  checkpoint/files/safetensors.cpp
  checkpoint/files/settings_file.cpp
  checkpoint/files/steps.cpp
  checkpoint/files/torch_shards.cpp
  checkpoint/files/verify.cpp
  comm/descriptors/signature.cpp
  core/trace_json.cpp
  fsdp/model_spec.cpp
  fsdp/gather_schedule.cpp
  fsdp/muon_plan.cpp
  fsdp/plan.cpp
  fsdp/precision.cpp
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
  comm/algorithms/coroutine.cpp
  comm/algorithms/host/direct_messages.cpp
  comm/algorithms/host/host_backend.cpp
  comm/algorithms/host/message_matching.cpp
  comm/algorithms/host/point_to_point.cpp
  comm/algorithms/host/receives.cpp
  comm/algorithms/inter_node/pair_exchange.cpp
  comm/algorithms/intra_node/gathers.cpp
  comm/algorithms/intra_node/intra_node_collectives.cpp
  comm/algorithms/intra_node/reductions.cpp
  comm/algorithms/intra_node/rounds.cpp
  comm/algorithms/intra_node/scans.cpp
  comm/algorithms/intra_node/scatters.cpp
  comm/algorithms/selection.cpp
  comm/api/group_calls.cpp
  comm/api/group_connection.cpp
  comm/api/group_state.cpp
  comm/bootstrap/endpoint.cpp
  comm/descriptors/arguments.cpp
  comm/descriptors/call.cpp
  comm/descriptors/uneven_slices.cpp
  comm/diagnostics/flight_recorder.cpp
  comm/transports/shm/node_channel.cpp
  comm/transports/shm/shm_peer_channel.cpp
)
set_target_properties(meshard-calls PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(meshard-calls PRIVATE MPI::MPI_CXX)

meshard_part(meshard-distributed
  comm/algorithms/composer.cpp
  comm/algorithms/host/host_composer.cpp
  comm/algorithms/host/neighbor_exchange.cpp
  comm/algorithms/inter_node/bruck.cpp
  comm/algorithms/inter_node/inter_node_collectives.cpp
  comm/algorithms/inter_node/leader_exchange.cpp
  comm/algorithms/inter_node/message_batch.cpp
  comm/algorithms/inter_node/network_plan.cpp
  comm/algorithms/inter_node/node_shares.cpp
  comm/algorithms/inter_node/pairwise.cpp
  comm/algorithms/inter_node/pipeline.cpp
  comm/algorithms/inter_node/pipeline_rows.cpp
  comm/algorithms/inter_node/tree_sum.cpp
  comm/algorithms/intra_node/chain.cpp
  comm/api/call_ledger.cpp
  comm/api/captured_calls.cpp
  comm/api/context.cpp
  comm/api/context_end.cpp
  comm/api/context_start.cpp
  comm/api/custom_op.cpp
  comm/api/gpu_requests.cpp
  comm/api/graph.cpp
  comm/api/group.cpp
  comm/api/group_factory.cpp
  comm/api/group_registry.cpp
  comm/api/group_requests.cpp
  comm/api/group_unknown_lengths.cpp
  comm/api/mesh.cpp
  comm/api/mesh_groups.cpp
  comm/api/preemption.cpp
  comm/api/rank_state.cpp
  comm/api/request.cpp
  comm/api/request_state.cpp
  comm/api/trace_range.cpp
  comm/bootstrap/bootstrap.cpp
  comm/bootstrap/communicators.cpp
  comm/bootstrap/discover_topology.cpp
  comm/bootstrap/endpoint_release.cpp
  comm/bootstrap/probe_network.cpp
  comm/bootstrap/votes.cpp
  comm/descriptors/hardware.cpp
  comm/descriptors/members.cpp
  comm/descriptors/mismatch.cpp
  comm/descriptors/topology.cpp
  comm/diagnostics/abort.cpp
  comm/diagnostics/control_channel.cpp
  comm/diagnostics/diagnosis.cpp
  comm/diagnostics/hang_probe.cpp
  comm/diagnostics/lateness.cpp
  comm/diagnostics/launch_check.cpp
  comm/diagnostics/operation.cpp
  comm/diagnostics/output_files.cpp
  comm/diagnostics/refusals.cpp
  comm/diagnostics/setup_wait.cpp
  comm/diagnostics/status_report.cpp
  comm/diagnostics/timeline.cpp
  comm/diagnostics/watchdog.cpp
  comm/transports/descriptor_passing.cpp
  comm/transports/network/mpi_peer_channel.cpp
  comm/transports/shm/arena_map.cpp
  comm/transports/shm/flag_tree.cpp
  comm/transports/shm/node_file.cpp
  comm/transports/shm/node_layout.cpp
  comm/transports/shm/shared_allocator.cpp
  comm/transports/shm/shared_heap.cpp
  comm/transports/shm/single_copy.cpp
  comm/transports/shm/zero_copy.cpp
  tensor/dist_tensor.cpp
  tensor/fill.cpp
  tensor/halo.cpp
  tensor/halo_exchange.cpp
  tensor/halo_plan.cpp
  tensor/mover_plan.cpp
  tensor/mover_run.cpp
  tensor/packing.cpp
  tensor/patch.cpp
  tensor/redistribution.cpp
  tensor/statistics.cpp
  tensor/tensor_state.cpp
  tensor/whole.cpp
  checkpoint/background_save.cpp
  checkpoint/background_writer.cpp
  checkpoint/block_traffic.cpp
  checkpoint/file_source.cpp
  checkpoint/files/draft.cpp
  checkpoint/files/file_plan.cpp
  checkpoint/local_shard.cpp
  checkpoint/inventory.cpp
  checkpoint/listing.cpp
  checkpoint/load.cpp
  checkpoint/load_plan.cpp
  checkpoint/load_plan_mapped.cpp
  checkpoint/mappings/advice.cpp
  checkpoint/mappings/make_tiling.cpp
  checkpoint/mappings/mapped_tensor.cpp
  checkpoint/mappings/name_pattern.cpp
  checkpoint/mappings/rules.cpp
  checkpoint/mappings/tiling.cpp
  checkpoint/metadata_exchange.cpp
  checkpoint/narrowing.cpp
  checkpoint/owner_settings.cpp
  checkpoint/replicas.cpp
  checkpoint/rows.cpp
  checkpoint/save.cpp
  checkpoint/series.cpp
  checkpoint/shard_copy.cpp
  checkpoint/shared_catalog.cpp
  checkpoint/io_plan.cpp
  checkpoint/source.cpp
  checkpoint/state_dict.cpp
  checkpoint/stored_state.cpp
  checkpoint/whole_copy.cpp
  fsdp/bucket_gather.cpp
  fsdp/clipper.cpp
  fsdp/fsdp.cpp
  fsdp/gatherer.cpp
  fsdp/grad_check.cpp
  fsdp/grad_norm.cpp
  fsdp/joint_norm.cpp
  fsdp/loss_scaler.cpp
  fsdp/model.cpp
  fsdp/model_capture.cpp
  fsdp/model_list.cpp
  fsdp/model_passes.cpp
  fsdp/muon.cpp
  fsdp/muon_exchange.cpp
  fsdp/optimizer.cpp
  fsdp/optimizer_state.cpp
  fsdp/param.cpp
  fsdp/param_state.cpp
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
target_link_libraries(meshard-distributed PRIVATE MPI::MPI_CXX nlohmann_json::nlohmann_json PkgConfig::hwloc)

meshard_part(meshard-capi
  capi/arguments.cpp
  capi/boundary.cpp
  capi/call_options.cpp
  capi/checkpoint.cpp
  capi/checkpoint_options.cpp
  capi/collectives.cpp
  capi/context.cpp
  capi/fsdp.cpp
  capi/group_handles.cpp
  capi/groups.cpp
  capi/halo.cpp
  capi/nonblocking.cpp
  capi/optimizer.cpp
  capi/preemption.cpp
  capi/requests.cpp
  capi/statistics.cpp
  capi/streams.cpp
  capi/tensor.cpp
  capi/unknown_lengths.cpp
)
set_target_properties(meshard-capi PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
target_link_libraries(meshard-capi PRIVATE MPI::MPI_CXX)

set(distributed_parts meshard-offline meshard-calls meshard-distributed meshard-capi)
set(MESHARD_DISTRIBUTED_PARTS ${distributed_parts} PARENT_SCOPE)

if(MESHARD_WITH_CUDA)
  meshard_part(meshard-nccl
    comm/algorithms/gpu/gpu_backend.cpp
    comm/algorithms/gpu/gpu_composer.cpp
    comm/algorithms/gpu/moves.cpp
    comm/algorithms/gpu/native_sum.cpp
    comm/algorithms/gpu/node_sum.cpp
    comm/algorithms/gpu/open_gpu.cpp
    comm/algorithms/gpu/ordered_sum.cpp
    comm/algorithms/gpu/peer_route.cpp
    comm/algorithms/gpu/rank_set_cache.cpp
    comm/algorithms/gpu/rank_set_resources.cpp
    comm/algorithms/gpu/slice_leaders.cpp
    comm/api/cuda_streams.cpp
    comm/diagnostics/comparisons.cpp
    comm/diagnostics/hang_monitor.cpp
    comm/transports/gpu_peers/address_range.cpp
    comm/transports/gpu_peers/peer_memory.cpp
    comm/transports/nccl/api.cpp
    comm/transports/nccl/buffers.cpp
    comm/transports/nccl/communicator_manager.cpp
    comm/transports/nccl/communicator_watchdog.cpp
    comm/transports/nccl/helper_thread.cpp
    comm/transports/nccl/launches.cpp
  )
  target_link_libraries(meshard-nccl PRIVATE MPI::MPI_CXX meshard-cuda-headers)
  meshard_part(meshard-nccl-registration comm/transports/nccl/registration.cpp)
  target_link_libraries(meshard-nccl-registration PRIVATE meshard-cuda-headers)
  set(gpu_parts ${gpu_kernels} meshard-nccl meshard-nccl-registration)
  set(gpu_libraries CUDA::cudart_static ${NCCL_LIBRARY} ${CMAKE_DL_LIBS})
else()
  meshard_part(meshard-without-nccl comm/api/without_nccl.cpp)
  target_link_libraries(meshard-without-nccl PRIVATE MPI::MPI_CXX)
  set(gpu_parts ${gpu_kernels} meshard-without-nccl)
  set(gpu_libraries "")
endif()

# All parts that neither make a context nor communicate.
set(support_parts ${local_parts} meshard-offline ${gpu_parts})
list(FILTER support_parts EXCLUDE REGEX "nccl$")
set(MESHARD_SUPPORT_PARTS ${support_parts} PARENT_SCOPE)
set(MESHARD_GPU_LIBRARIES ${gpu_libraries} PARENT_SCOPE)

function(meshard_whole name)
  meshard_library(${name} ${ARGN} PARTS ${local_parts} ${distributed_parts} ${gpu_parts})
  target_link_libraries(${name} PUBLIC $<BUILD_INTERFACE:MPI::MPI_CXX>
    PRIVATE "$<BUILD_INTERFACE:PkgConfig::xxHash;PkgConfig::hwloc;${gpu_libraries}>")
endfunction()

# For the tools, microbenchmarks and tests, which use more than the public API.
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
