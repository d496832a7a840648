#pragma once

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
  if constexpr (requires { options.accumulate; }) call.accumulate = options.accumulate;
  return call;
}

inline TrackedCall pairwise_call(Collective collective, ConstView input, int to, View output,
                                 int from, Caller caller) {
  TrackedCall call = move_call(collective, input, output, caller);
  call.to = to;
  call.from = from;
  return call;
}

inline TrackedCall barrier_call(const CallOptions& options, Caller caller) {
  const auto& stream = Access::pointer(options.stream);
  const View none(nullptr, 0, DType::u8, stream ? stream->device() : Device::host);
  return move_call(Collective::barrier, none, none, caller);
}

inline TrackedCall send_call(ConstView input, int to, Caller caller) {
  return pairwise_call(Collective::send, input, to, View(nullptr, 0, input.dtype(), input.device()),
                       kNobody, caller);
}

}  // namespace meshard::detail
