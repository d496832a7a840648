#include "capi/call_options.hpp"
#include "capi/requests.hpp"

using namespace meshard;
using namespace meshard::capi;

meshard_status meshard_iall_reduce(const meshard_group* group, meshard_view input,
                                   meshard_view output, meshard_op op,
                                   const meshard_call_options* options, meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).iall_reduce(view_of(input), view_of(output), reduce_options(op, options),
                                       caller);
  });
}

meshard_status meshard_ireduce(const meshard_group* group, meshard_view input, meshard_view output,
                               meshard_op op, int root, const meshard_call_options* options,
                               meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).ireduce(view_of(input), view_of(output), root,
                                   reduce_options(op, options), caller);
  });
}

meshard_status meshard_ireduce_scatter(const meshard_group* group, meshard_view input,
                                       meshard_view output, meshard_op op,
                                       const meshard_call_options* options,
                                       meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).ireduce_scatter(view_of(input), view_of(output),
                                           scatter_options(op, options), caller);
  });
}

meshard_status meshard_ireduce_scatter_v(const meshard_group* group, meshard_view input,
                                         meshard_view output, const size_t* counts, meshard_op op,
                                         const meshard_call_options* options,
                                         meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(
        options, GivenOptions::kReduction | GivenOptions::kAccumulate | GivenOptions::kInputCounts);
    return group_of(group).ireduce_scatter_v(given.records(input), given.records(output),
                                             given.input_counts(group, counts), given.scattered(op),
                                             caller);
  });
}

meshard_status meshard_iscan(const meshard_group* group, meshard_view input, meshard_view output,
                             meshard_op op, const meshard_call_options* options,
                             meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).iscan(view_of(input), view_of(output), reduce_options(op, options),
                                 caller);
  });
}

meshard_status meshard_iexclusive_scan(const meshard_group* group, meshard_view input,
                                       meshard_view output, meshard_op op,
                                       const meshard_call_options* options,
                                       meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).iexclusive_scan(view_of(input), view_of(output),
                                           reduce_options(op, options), caller);
  });
}

meshard_status meshard_iall_gather(const meshard_group* group, meshard_view input,
                                   meshard_view output, const meshard_call_options* options,
                                   meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).iall_gather(view_of(input), view_of(output), call_options(options),
                                       caller);
  });
}

meshard_status meshard_iall_gather_v(const meshard_group* group, meshard_view input,
                                     meshard_view output, const size_t* counts,
                                     const meshard_call_options* options,
                                     meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kOutputCounts);
    return group_of(group).iall_gather_v(given.records(input), given.records(output),
                                         given.output_counts(group, counts), given.plain(), caller);
  });
}

meshard_status meshard_igather(const meshard_group* group, meshard_view input, meshard_view output,
                               int root, const meshard_call_options* options,
                               meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).igather(view_of(input), view_of(output), root, call_options(options),
                                   caller);
  });
}

meshard_status meshard_ibroadcast(const meshard_group* group, meshard_view input,
                                  meshard_view output, int root,
                                  const meshard_call_options* options, meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).ibroadcast(view_of(input), view_of(output), root, call_options(options),
                                      caller);
  });
}

meshard_status meshard_iscatter(const meshard_group* group, meshard_view input, meshard_view output,
                                int root, const meshard_call_options* options,
                                meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).iscatter(view_of(input), view_of(output), root, call_options(options),
                                    caller);
  });
}

meshard_status meshard_iall_to_all(const meshard_group* group, meshard_view input,
                                   meshard_view output, const meshard_call_options* options,
                                   meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kRecords);
    return group_of(group).iall_to_all(given.records(input), given.records(output), given.plain(),
                                       caller);
  });
}

meshard_status meshard_iall_to_all_v(const meshard_group* group, meshard_view input,
                                     meshard_view output, const size_t* input_counts,
                                     const size_t* output_counts,
                                     const meshard_call_options* options,
                                     meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kInputCounts | GivenOptions::kOutputCounts);
    return group_of(group).iall_to_all_v(
        given.records(input), given.records(output), given.input_counts(group, input_counts),
        given.output_counts(group, output_counts), given.plain(), caller);
  });
}

meshard_status meshard_igather_v(const meshard_group* group, meshard_view input,
                                 meshard_view output, const size_t* counts, int root,
                                 const meshard_call_options* options, meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kOutputCounts);
    return group_of(group).igather_v(given.records(input), given.records(output),
                                     given.output_counts(group, counts), root, given.plain(),
                                     caller);
  });
}

meshard_status meshard_iscatter_v(const meshard_group* group, meshard_view input,
                                  meshard_view output, const size_t* counts, int root,
                                  const meshard_call_options* options, meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kInputCounts);
    return group_of(group).iscatter_v(given.records(input), given.records(output),
                                      given.input_counts(group, counts), root, given.plain(),
                                      caller);
  });
}

meshard_status meshard_ibarrier(const meshard_group* group, const meshard_call_options* options,
                                meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return group_of(group).ibarrier(call_options(options), caller);
  });
}

meshard_status meshard_isend(const meshard_group* group, meshard_view input, int to,
                             const meshard_call_options* options, meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kSendTag);
    return group_of(group).isend(view_of(input), given.to(to), given.plain(), caller);
  });
}

meshard_status meshard_irecv(const meshard_group* group, meshard_view output, int from,
                             const meshard_call_options* options, meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kRecvTag);
    return group_of(group).irecv(view_of(output), given.from(from), given.plain(), caller);
  });
}

meshard_status meshard_iexchange(const meshard_group* group, meshard_view input, int to,
                                 meshard_view output, int from, const meshard_call_options* options,
                                 meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    const GivenOptions given(options, GivenOptions::kSendTag | GivenOptions::kRecvTag);
    return group_of(group).iexchange(view_of(input), given.to(to), view_of(output),
                                     given.from(from), given.plain(), caller);
  });
}
