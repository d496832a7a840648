#include "meshard/group.hpp"

#include "comm/api/group_state.hpp"
#include "comm/api/runtime.hpp"
#include "core/access.hpp"
#include "core/views.hpp"

namespace meshard {

using detail::Access;
using detail::Collective;

namespace {

void submit(const Group& group, detail::TrackedCall&& call, const Stream& stream,
            const detail::UnevenCounts& counts = {}) {
  // Not a message: the stages of a pipeline would each throw at another place in their schedule.
  const bool reports_skipped_steps =
      !stream && !is_pairwise(call.collective) &&
      (call.input.device() == Device::cuda || call.output.device() == Device::cuda);
  detail::GroupState& state = Access::state(group);
  state.submit(std::move(call), Access::pointer(stream).get(), counts);
  if (reports_skipped_steps) state.runtime().device().caller_stream().throw_deferred_error();
}

// Field by field, since GCC would clear a braced one with an instruction that is slow to start.
detail::TrackedCall moving(Collective collective, ConstView input, View output, Caller caller,
                           int root = kNobody) {
  detail::TrackedCall call;
  call.collective = collective;
  call.input = input;
  call.output = output;
  call.root = root;
  call.site.caller = caller;
  return call;
}

template <class Options>
detail::TrackedCall reducing(Collective collective, ConstView input, View output,
                             const Options& options, Caller caller, int root = kNobody) {
  detail::TrackedCall call = moving(collective, input, output, caller, root);
  call.op = options.op;
  call.order = options.order;
  if constexpr (requires { options.accumulate; }) call.accumulate = options.accumulate;
  return call;
}

detail::TrackedCall pairing(Collective collective, ConstView input, int to, View output, int from,
                            Caller caller) {
  detail::TrackedCall call = moving(collective, input, output, caller);
  call.to = to;
  call.from = from;
  return call;
}

}  // namespace

const std::string& Group::name() const { return Access::state(*this).members().name; }
int Group::rank() const { return Access::state(*this).members().self; }
int Group::size() const { return Access::state(*this).members().size(); }
const std::vector<int>& Group::ranks() const { return Access::state(*this).members().ranks; }

void Group::all_reduce(ConstView input, View output, const ReduceOptions& options,
                       Caller caller) const {
  submit(*this, reducing(Collective::all_reduce, input, output, options, caller), options.stream);
}

void Group::reduce(ConstView input, View output, int root, const ReduceOptions& options,
                   Caller caller) const {
  submit(*this, reducing(Collective::reduce, input, output, options, caller, root), options.stream);
}

void Group::reduce_scatter(ConstView input, View output, const ReduceScatterOptions& options,
                           Caller caller) const {
  submit(*this, reducing(Collective::reduce_scatter, input, output, options, caller),
         options.stream);
}

void Group::reduce_scatter_v(ConstView input, View output, Counts counts,
                             const ReduceScatterOptions& options, Caller caller) const {
  submit(*this, reducing(Collective::reduce_scatter_v, input, output, options, caller),
         options.stream, {.of_input = counts});
}

void Group::all_gather(ConstView input, View output, const CallOptions& options,
                       Caller caller) const {
  submit(*this, moving(Collective::all_gather, input, output, caller), options.stream);
}

void Group::all_gather_v(ConstView input, View output, Counts counts, const CallOptions& options,
                         Caller caller) const {
  submit(*this, moving(Collective::all_gather_v, input, output, caller), options.stream,
         {.of_output = counts});
}

void Group::gather(ConstView input, View output, int root, const CallOptions& options,
                   Caller caller) const {
  submit(*this, moving(Collective::gather, input, output, caller, root), options.stream);
}

void Group::broadcast(ConstView input, View output, int root, const CallOptions& options,
                      Caller caller) const {
  submit(*this, moving(Collective::broadcast, input, output, caller, root), options.stream);
}

void Group::scatter(ConstView input, View output, int root, const CallOptions& options,
                    Caller caller) const {
  submit(*this, moving(Collective::scatter, input, output, caller, root), options.stream);
}

void Group::all_to_all(ConstView input, View output, const CallOptions& options,
                       Caller caller) const {
  submit(*this, moving(Collective::all_to_all, input, output, caller), options.stream);
}

void Group::all_to_all_v(ConstView input, View output, Counts input_counts, Counts output_counts,
                         const CallOptions& options, Caller caller) const {
  submit(*this, moving(Collective::all_to_all_v, input, output, caller), options.stream,
         {input_counts, output_counts});
}

void Group::barrier(const CallOptions& options, Caller caller) const {
  const auto& stream = Access::pointer(options.stream);
  const View none(nullptr, 0, DType::u8, stream ? stream->device() : Device::host);
  submit(*this, moving(Collective::barrier, none, none, caller), options.stream);
}

void Group::send(ConstView input, int to, const CallOptions& options, Caller caller) const {
  const View none(nullptr, 0, input.dtype(), input.device());
  submit(*this, pairing(Collective::send, input, to, none, kNobody, caller), options.stream);
}

void Group::recv(View output, int from, const CallOptions& options, Caller caller) const {
  submit(*this, pairing(Collective::recv, {}, kNobody, output, from, caller), options.stream);
}

void Group::exchange(ConstView input, int to, View output, int from, const CallOptions& options,
                     Caller caller) const {
  submit(*this, pairing(Collective::exchange, input, to, output, from, caller), options.stream);
}

Counters Group::counters() const { return Access::state(*this).counters(); }
Lateness Group::lateness() const { return Access::state(*this).lateness(); }

Buffer Group::allocate(std::size_t count, DType dtype, const AllocateOptions& options) const {
  detail::GroupState& state = Access::state(*this);
  const detail::SetupLock setting_up = state.runtime().lock_setup();
  state.bootstrap().all_or_none("allocate", [&] {
    detail::check_dtype(dtype);
    if (count > detail::kMaxCount) {
      detail::refuse("rank {}: cannot allocate {} elements on {}; was the count negative?",
                     ranks()[rank()], count, state.members().describe());
    }
  });
  const Device device = options.device.value_or(state.runtime().settings().device);
  state.bootstrap().agree(
      "allocate",
      fmt::format("{} memory\n{}", name_of(device),
                  options.symmetric ? fmt::format("symmetric, {} {}", count, name_of(dtype))
                                    : "not symmetric"));
  return Access::make<Buffer>(state.backend(device).allocate(count, dtype, options.symmetric));
}

}  // namespace meshard
