!> The whole Fortran API. A call that fails sets its `stat`, or without one ends the whole job.
module meshard
  use meshard_arguments, only: meshard_last_error, meshard_ok, meshard_error_invalid_argument, &
    meshard_error_misuse, meshard_error_mismatch, meshard_error_timeout, &
    meshard_error_peer_failed, meshard_error_cancelled, meshard_error_out_of_memory, &
    meshard_error_io, meshard_error_bad_file, meshard_error_mpi, meshard_error_unavailable, &
    meshard_error_cuda, meshard_error_nccl, meshard_error_not_finite, &
    meshard_f64, meshard_f32, meshard_f16, meshard_bf16, &
    meshard_i8, meshard_i16, meshard_i32, meshard_i64, meshard_c64, meshard_c128, meshard_host, &
    meshard_cuda, meshard_no_timeout, meshard_text, meshard_bytes, meshard_located_f64, &
    meshard_located_f32, meshard_located_i64, meshard_located_i32
  use meshard_calls, only: meshard_any_source, meshard_any_tag, meshard_message_info
  use meshard_checkpoints
  use meshard_groups
  use meshard_halos
  use meshard_meshes, only: meshard_context, meshard_mesh, meshard_rest, meshard_thread_single, &
    meshard_thread_funneled, meshard_thread_serialized, meshard_thread_multiple
  use meshard_redistributions
  use meshard_reductions, only: meshard_op, meshard_sum, meshard_avg, meshard_prod, meshard_min, &
    meshard_max, meshard_order_automatic, meshard_order_ordered, meshard_order_native, &
    meshard_logical_and, meshard_logical_or, meshard_logical_xor, meshard_bit_and, meshard_bit_or, &
    meshard_bit_xor, meshard_min_loc, meshard_max_loc, meshard_custom_op, meshard_combine
  use meshard_requests
  use meshard_statistics, only: meshard_evaluate, meshard_statistic_value, meshard_statistic_sum, &
    meshard_statistic_mean, meshard_statistic_dot, meshard_statistic_norm, &
    meshard_statistic_max_norm, meshard_statistic_min, meshard_statistic_max
  use meshard_streams, only: meshard_stream, meshard_event
  use meshard_tensors
  use meshard_views, only: meshard_view
  implicit none
end module
