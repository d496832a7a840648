#include "capi/call_options.hpp"

using namespace meshard;
using namespace meshard::capi;

meshard_status meshard_all_reduce(const meshard_group* group, meshard_view input,
                                  meshard_view output, meshard_op op,
                                  const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).all_reduce(view_of(input), view_of(output), reduce_options(op, options),
                               caller);
  });
}

meshard_status meshard_reduce(const meshard_group* group, meshard_view input, meshard_view output,
                              meshard_op op, int root, const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).reduce(view_of(input), view_of(output), root, reduce_options(op, options),
                           caller);
  });
}

meshard_status meshard_reduce_scatter(const meshard_group* group, meshard_view input,
                                      meshard_view output, meshard_op op,
                                      const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).reduce_scatter(view_of(input), view_of(output), scatter_options(op, options),
                                   caller);
  });
}

meshard_status meshard_reduce_scatter_v(const meshard_group* group, meshard_view input,
                                        meshard_view output, const size_t* counts, meshard_op op,
                                        const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(
        options, GivenOptions::kReduction | GivenOptions::kAccumulate | GivenOptions::kInputCounts);
    group_of(group).reduce_scatter_v(given.records(input), given.records(output),
                                     given.input_counts(group, counts), given.scattered(op),
                                     caller);
  });
}

meshard_status meshard_scan(const meshard_group* group, meshard_view input, meshard_view output,
                            meshard_op op, const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).scan(view_of(input), view_of(output), reduce_options(op, options), caller);
  });
}

meshard_status meshard_exclusive_scan(const meshard_group* group, meshard_view input,
                                      meshard_view output, meshard_op op,
                                      const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).exclusive_scan(view_of(input), view_of(output), reduce_options(op, options),
                                   caller);
  });
}

meshard_status meshard_all_gather(const meshard_group* group, meshard_view input,
                                  meshard_view output, const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).all_gather(view_of(input), view_of(output), call_options(options), caller);
  });
}

meshard_status meshard_all_gather_v(const meshard_group* group, meshard_view input,
                                    meshard_view output, const size_t* counts,
                                    const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kOutputCounts);
    group_of(group).all_gather_v(given.records(input), given.records(output),
                                 given.output_counts(group, counts), given.plain(), caller);
  });
}

meshard_status meshard_gather(const meshard_group* group, meshard_view input, meshard_view output,
                              int root, const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).gather(view_of(input), view_of(output), root, call_options(options), caller);
  });
}

meshard_status meshard_broadcast(const meshard_group* group, meshard_view input,
                                 meshard_view output, int root,
                                 const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).broadcast(view_of(input), view_of(output), root, call_options(options), caller);
  });
}

meshard_status meshard_scatter(const meshard_group* group, meshard_view input, meshard_view output,
                               int root, const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    group_of(group).scatter(view_of(input), view_of(output), root, call_options(options), caller);
  });
}

meshard_status meshard_all_to_all(const meshard_group* group, meshard_view input,
                                  meshard_view output, const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kRecords);
    group_of(group).all_to_all(given.records(input), given.records(output), given.plain(), caller);
  });
}

meshard_status meshard_all_to_all_v(const meshard_group* group, meshard_view input,
                                    meshard_view output, const size_t* input_counts,
                                    const size_t* output_counts,
                                    const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kInputCounts | GivenOptions::kOutputCounts);
    group_of(group).all_to_all_v(given.records(input), given.records(output),
                                 given.input_counts(group, input_counts),
                                 given.output_counts(group, output_counts), given.plain(), caller);
  });
}

meshard_status meshard_gather_v(const meshard_group* group, meshard_view input, meshard_view output,
                                const size_t* counts, int root,
                                const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kOutputCounts);
    group_of(group).gather_v(given.records(input), given.records(output),
                             given.output_counts(group, counts), root, given.plain(), caller);
  });
}

meshard_status meshard_scatter_v(const meshard_group* group, meshard_view input,
                                 meshard_view output, const size_t* counts, int root,
                                 const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kInputCounts);
    group_of(group).scatter_v(given.records(input), given.records(output),
                              given.input_counts(group, counts), root, given.plain(), caller);
  });
}

meshard_status meshard_barrier(const meshard_group* group, const meshard_call_options* options) {
  return guarded([&](Caller caller) { group_of(group).barrier(call_options(options), caller); });
}

meshard_status meshard_send(const meshard_group* group, meshard_view input, int to,
                            const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kSendTag);
    group_of(group).send(view_of(input), given.to(to), given.plain(), caller);
  });
}

meshard_status meshard_recv(const meshard_group* group, meshard_view output, int from,
                            const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kRecvTag);
    group_of(group).recv(view_of(output), given.from(from), given.plain(), caller);
  });
}

meshard_status meshard_exchange(const meshard_group* group, meshard_view input, int to,
                                meshard_view output, int from,
                                const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kSendTag | GivenOptions::kRecvTag);
    group_of(group).exchange(view_of(input), given.to(to), view_of(output), given.from(from),
                             given.plain(), caller);
  });
}

meshard_status meshard_custom_op_create(meshard_combine_function combine, size_t record_bytes,
                                        void* user, meshard_custom_op** op) {
  return guarded([&] {
    const auto function = [call = NEEDED(combine), user](const void* left, void* right,
                                                         std::size_t count) {
      call(left, right, count, user);
    };
    hand_out(op, "op", [&] { return meshard_custom_op{CustomOp(function, record_bytes)}; });
  });
}

void meshard_custom_op_destroy(meshard_custom_op* op) { delete op; }

meshard_status meshard_cast(meshard_view input, meshard_view output,
                            const meshard_call_options* options) {
  return guarded([&] { cast(view_of(input), view_of(output), call_options(options)); });
}

meshard_status meshard_group_allocate(const meshard_group* group, size_t count, meshard_dtype dtype,
                                      const meshard_allocate_options* options,
                                      meshard_buffer** buffer) {
  return guarded([&] {
    const meshard_allocate_options given = completed(options, MESHARD_ALLOCATE_OPTIONS_INIT);
    const AllocateOptions chosen = {.device = device_or_default(given.device),
                                    .symmetric = given.symmetric != 0};
    hand_out(buffer, "buffer", [&] {
      return meshard_buffer{
          std::make_shared<Buffer>(group_of(group).allocate(count, dtype_of(dtype), chosen))};
    });
  });
}

meshard_status meshard_context_allocate(const meshard_context* context, size_t count,
                                        meshard_dtype dtype, meshard_buffer** buffer) {
  return guarded([&] {
    hand_out(buffer, "buffer", [&] {
      return meshard_buffer{
          std::make_shared<Buffer>(NEEDED(context)->context->allocate(count, dtype_of(dtype)))};
    });
  });
}

meshard_status meshard_context_allocate_pinned(const meshard_context* context, size_t count,
                                               meshard_dtype dtype, meshard_buffer** buffer) {
  return guarded([&] {
    hand_out(buffer, "buffer", [&] {
      return meshard_buffer{std::make_shared<Buffer>(
          NEEDED(context)->context->allocate_pinned(count, dtype_of(dtype)))};
    });
  });
}

meshard_status meshard_buffer_view(const meshard_buffer* buffer, meshard_view* view) {
  return guarded([&] { *NEEDED(view) = to_c(NEEDED(buffer)->buffer->view()); });
}

void meshard_buffer_destroy(meshard_buffer* buffer) { delete buffer; }
