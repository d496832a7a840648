#pragma once

#include "comm/descriptors/arguments.hpp"
#include "comm/diagnostics/tracked_call.hpp"
#include "core/access.hpp"
#include "device/device.hpp"

// Builds call descriptors from the arguments of Group's methods.

namespace meshard::detail {

inline TrackedCall move_call(Collective collective, ConstView input, View output, Caller caller,
                             int root = kNobody) {
  TrackedCall call;
  call.collective = collective;
  call.input = input;
  call.output = output;
  call.root = root;
  call.site.caller = caller;
  return call;
}

template <class Options>
TrackedCall reduce_call(Collective collective, ConstView input, View output, const Options& options,
                        Caller caller, int root = kNobody) {
  TrackedCall call = move_call(collective, input, output, caller, root);
  call.op = options.op;
  call.order = options.order;
  call.has_factor = options.factor.has_value();
  call.factor = options.factor.value_or(1);
  call.custom = Access::pointer(options.custom).get();
  if constexpr (requires { options.accumulate; }) call.accumulate = options.accumulate;
  return call;
}

inline TrackedCall pairwise_call(Collective collective, ConstView input, Envelope to, View output,
                                 Envelope from, Caller caller) {
  TrackedCall call = move_call(collective, input, output, caller);
  call.to = to.rank;
  call.to_tag = to.tag;
  call.from = from.rank;
  call.from_tag = from.tag;
  return call;
}

inline TrackedCall barrier_call(const CallOptions& options, Caller caller) {
  const auto& stream = Access::pointer(options.stream);
  const View none(nullptr, 0, DType::u8, stream ? stream->device() : Device::host);
  return move_call(Collective::barrier, none, none, caller);
}

inline TrackedCall send_call(ConstView input, Envelope to, Caller caller) {
  return pairwise_call(Collective::send, input, to, View(nullptr, 0, input.dtype(), input.device()),
                       kNobody, caller);
}

inline TrackedCall recv_up_to_call(Records output, Envelope from, MessageInfo& info,
                                   Caller caller) {
  TrackedCall call = pairwise_call(Collective::recv, {}, kNobody, output.view(), from, caller);
  call.length = Length::up_to;
  call.record_size =
      output.record_size() <= UINT32_MAX ? static_cast<std::uint32_t>(output.record_size()) : 0;
  call.info = &info;
  // As a receive from kNobody leaves it.
  info = {};
  return call;
}

inline UnevenCounts counts_of_input(ConstRecords input, Counts counts) {
  return {.of_input = counts, .input_record = input.record_size()};
}

inline UnevenCounts counts_of_output(Records output, Counts counts) {
  return {.of_output = counts, .output_record = output.record_size()};
}

}  // namespace meshard::detail
