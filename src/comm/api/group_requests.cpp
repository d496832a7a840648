// Group's non-blocking calls.

#include "comm/api/group_state.hpp"
#include "comm/api/make_call.hpp"
#include "meshard/group.hpp"

namespace meshard {

using detail::Access;
using detail::barrier_call;
using detail::Collective;
using detail::move_call;
using detail::pairwise_call;
using detail::reduce_call;
using detail::send_call;

namespace {

/// A view that a rank does not use may be empty, and then says nothing about the device.
Device device_of(const detail::Call& call) {
  if (call.output.count() > 0) return call.output.device();
  return call.input.count() > 0 || call.output.device() == Device::host ? call.input.device()
                                                                        : call.output.device();
}

Request start(const Group& group, detail::TrackedCall call, const Stream& stream,
              const detail::UnevenCounts& counts = {}) {
  detail::GroupState& state = detail::GroupState::of(group);
  detail::RankState& rank = state.environment();
  detail::DeviceStream* const after = Access::pointer(stream).get();
  const Device device = device_of(call);
  const bool has_device = device == Device::host || (device == Device::cuda && rank.has_gpu());
  if (!has_device || (after != nullptr && !rank.device(device).owns(*after))) {
    // The blocking or enqueued form refuses such a call with the usual message, and announces the
    // refusal to the group.
    state.submit_in_place(call, after, counts);
    if (after != nullptr) after->synchronize();
    return {};
  }
  try {
    (after != nullptr ? *after : rank.device(device).caller_stream())
        .refuse_capture("a non-blocking call");
  } catch (const Error& error) {
    state.announce_refusal(error);
    throw;
  }
  call.is_request = true;
  return rank.start_request(
      device, after, [&](detail::DeviceStream& own) { state.submit_in_place(call, &own, counts); });
}

}  // namespace

Request Group::iall_reduce(ConstView input, View output, const ReduceOptions& options,
                           Caller caller) const {
  return start(*this, reduce_call(Collective::all_reduce, input, output, options, caller),
               options.stream);
}

Request Group::ireduce(ConstView input, View output, int root, const ReduceOptions& options,
                       Caller caller) const {
  return start(*this, reduce_call(Collective::reduce, input, output, options, caller, root),
               options.stream);
}

Request Group::ireduce_scatter(ConstView input, View output, const ReduceScatterOptions& options,
                               Caller caller) const {
  return start(*this, reduce_call(Collective::reduce_scatter, input, output, options, caller),
               options.stream);
}

Request Group::ireduce_scatter_v(ConstRecords input, Records output, Counts counts,
                                 const ReduceScatterOptions& options, Caller caller) const {
  return start(
      *this,
      reduce_call(Collective::reduce_scatter_v, input.view(), output.view(), options, caller),
      options.stream, detail::counts_of_input(input, counts));
}

Request Group::iscan(ConstView input, View output, const ReduceOptions& options,
                     Caller caller) const {
  return start(*this, reduce_call(Collective::scan, input, output, options, caller),
               options.stream);
}

Request Group::iexclusive_scan(ConstView input, View output, const ReduceOptions& options,
                               Caller caller) const {
  return start(*this, reduce_call(Collective::exclusive_scan, input, output, options, caller),
               options.stream);
}

Request Group::iall_gather(ConstView input, View output, const CallOptions& options,
                           Caller caller) const {
  return start(*this, move_call(Collective::all_gather, input, output, caller), options.stream);
}

Request Group::iall_gather_v(ConstRecords input, Records output, Counts counts,
                             const CallOptions& options, Caller caller) const {
  return start(*this, move_call(Collective::all_gather_v, input.view(), output.view(), caller),
               options.stream, detail::counts_of_output(output, counts));
}

Request Group::igather(ConstView input, View output, int root, const CallOptions& options,
                       Caller caller) const {
  return start(*this, move_call(Collective::gather, input, output, caller, root), options.stream);
}

Request Group::ibroadcast(ConstView input, View output, int root, const CallOptions& options,
                          Caller caller) const {
  return start(*this, move_call(Collective::broadcast, input, output, caller, root),
               options.stream);
}

Request Group::iscatter(ConstView input, View output, int root, const CallOptions& options,
                        Caller caller) const {
  return start(*this, move_call(Collective::scatter, input, output, caller, root), options.stream);
}

Request Group::iall_to_all(ConstRecords input, Records output, const CallOptions& options,
                           Caller caller) const {
  return start(*this, move_call(Collective::all_to_all, input.view(), output.view(), caller),
               options.stream, {.input_record = input.record_size()});
}

Request Group::iall_to_all_v(ConstRecords input, Records output, Counts input_counts,
                             Counts output_counts, const CallOptions& options,
                             Caller caller) const {
  return start(*this, move_call(Collective::all_to_all_v, input.view(), output.view(), caller),
               options.stream,
               {input_counts, output_counts, input.record_size(), output.record_size()});
}

Request Group::igather_v(ConstRecords input, Records output, Counts counts, int root,
                         const CallOptions& options, Caller caller) const {
  return start(*this, move_call(Collective::gather_v, input.view(), output.view(), caller, root),
               options.stream, detail::counts_of_output(output, counts));
}

Request Group::iscatter_v(ConstRecords input, Records output, Counts counts, int root,
                          const CallOptions& options, Caller caller) const {
  return start(*this, move_call(Collective::scatter_v, input.view(), output.view(), caller, root),
               options.stream, detail::counts_of_input(input, counts));
}

Request Group::ibarrier(const CallOptions& options, Caller caller) const {
  return start(*this, barrier_call(options, caller), options.stream);
}

Request Group::isend(ConstView input, Envelope to, const CallOptions& options,
                     Caller caller) const {
  return start(*this, send_call(input, to, caller), options.stream);
}

Request Group::irecv(View output, Envelope from, const CallOptions& options, Caller caller) const {
  return start(*this, pairwise_call(Collective::recv, {}, kNobody, output, from, caller),
               options.stream);
}

Request Group::irecv_up_to(Records output, Envelope from, MessageInfo& info,
                           const CallOptions& options, Caller caller) const {
  return start(*this, detail::recv_up_to_call(output, from, info, caller), options.stream);
}

Request Group::iexchange(ConstView input, Envelope to, View output, Envelope from,
                         const CallOptions& options, Caller caller) const {
  return start(*this, pairwise_call(Collective::exchange, input, to, output, from, caller),
               options.stream);
}

}  // namespace meshard
