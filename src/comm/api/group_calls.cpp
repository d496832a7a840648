// Group's blocking and enqueued calls.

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

[[gnu::noinline]] void submit(const Group& group, detail::TrackedCall&& call, const Stream& stream,
                              const detail::UnevenCounts& counts) {
  // A blocking GPU collective also throws deferred errors, such as that of a skipped optimizer
  // step. Sends and receives do not: the stages of a pipeline would each throw at a different place
  // in their schedule.
  const bool reports_skipped_steps =
      !stream && !is_pairwise(call.collective) &&
      (call.input.device() == Device::cuda || call.output.device() == Device::cuda);
  detail::GroupState& state = detail::GroupState::of(group);
  state.submit_in_place(call, Access::pointer(stream).get(), counts);
  if (reports_skipped_steps) state.environment().device().caller_stream().throw_deferred_error();
}

/// Its caller inlines all that it can, so a short call runs code that is made for its one
/// collective.
template <class MakeCall>
void submit_inline(const Group& group, ConstView input, ConstView output, const Stream& stream,
                   const Caller& caller, const MakeCall& make_call,
                   const detail::UnevenCounts& counts = {}) {
  detail::GroupState& state = detail::GroupState::of(group);
  if (stream || state.environment().gpu() != nullptr || !detail::is_usual(input) ||
      !detail::is_usual(output)) {
    submit(group, make_call(), stream, counts);
  } else {
    state.run_on_host(caller, counts, make_call);
  }
}

}  // namespace

[[gnu::flatten, gnu::hot]] void Group::all_reduce(ConstView input, View output,
                                                  const ReduceOptions& options,
                                                  Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller, [&] {
    return reduce_call(Collective::all_reduce, input, output, options, caller);
  });
}

[[gnu::flatten, gnu::hot]] void Group::reduce(ConstView input, View output, int root,
                                              const ReduceOptions& options, Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller, [&] {
    return reduce_call(Collective::reduce, input, output, options, caller, root);
  });
}

[[gnu::flatten, gnu::hot]] void Group::reduce_scatter(ConstView input, View output,
                                                      const ReduceScatterOptions& options,
                                                      Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller, [&] {
    return reduce_call(Collective::reduce_scatter, input, output, options, caller);
  });
}

[[gnu::flatten, gnu::hot]] void Group::reduce_scatter_v(ConstRecords input, Records output,
                                                        Counts counts,
                                                        const ReduceScatterOptions& options,
                                                        Caller caller) const {
  submit_inline(
      *this, input.view(), output.view(), options.stream, caller,
      [&] {
        return reduce_call(Collective::reduce_scatter_v, input.view(), output.view(), options,
                           caller);
      },
      detail::counts_of_input(input, counts));
}

[[gnu::flatten, gnu::hot]] void Group::scan(ConstView input, View output,
                                            const ReduceOptions& options, Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller,
                [&] { return reduce_call(Collective::scan, input, output, options, caller); });
}

[[gnu::flatten, gnu::hot]] void Group::exclusive_scan(ConstView input, View output,
                                                      const ReduceOptions& options,
                                                      Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller, [&] {
    return reduce_call(Collective::exclusive_scan, input, output, options, caller);
  });
}

[[gnu::flatten, gnu::hot]] void Group::all_gather(ConstView input, View output,
                                                  const CallOptions& options, Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller,
                [&] { return move_call(Collective::all_gather, input, output, caller); });
}

[[gnu::flatten, gnu::hot]] void Group::all_gather_v(ConstRecords input, Records output,
                                                    Counts counts, const CallOptions& options,
                                                    Caller caller) const {
  submit_inline(
      *this, input.view(), output.view(), options.stream, caller,
      [&] { return move_call(Collective::all_gather_v, input.view(), output.view(), caller); },
      detail::counts_of_output(output, counts));
}

[[gnu::flatten, gnu::hot]] void Group::gather(ConstView input, View output, int root,
                                              const CallOptions& options, Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller,
                [&] { return move_call(Collective::gather, input, output, caller, root); });
}

[[gnu::flatten, gnu::hot]] void Group::broadcast(ConstView input, View output, int root,
                                                 const CallOptions& options, Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller,
                [&] { return move_call(Collective::broadcast, input, output, caller, root); });
}

[[gnu::flatten, gnu::hot]] void Group::scatter(ConstView input, View output, int root,
                                               const CallOptions& options, Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller,
                [&] { return move_call(Collective::scatter, input, output, caller, root); });
}

[[gnu::flatten, gnu::hot]] void Group::all_to_all(ConstRecords input, Records output,
                                                  const CallOptions& options, Caller caller) const {
  submit_inline(
      *this, input.view(), output.view(), options.stream, caller,
      [&] { return move_call(Collective::all_to_all, input.view(), output.view(), caller); },
      {.input_record = input.record_size()});
}

[[gnu::flatten, gnu::hot]] void Group::all_to_all_v(ConstRecords input, Records output,
                                                    Counts input_counts, Counts output_counts,
                                                    const CallOptions& options,
                                                    Caller caller) const {
  submit_inline(
      *this, input.view(), output.view(), options.stream, caller,
      [&] { return move_call(Collective::all_to_all_v, input.view(), output.view(), caller); },
      {input_counts, output_counts, input.record_size(), output.record_size()});
}

[[gnu::flatten, gnu::hot]] void Group::gather_v(ConstRecords input, Records output, Counts counts,
                                                int root, const CallOptions& options,
                                                Caller caller) const {
  submit_inline(
      *this, input.view(), output.view(), options.stream, caller,
      [&] { return move_call(Collective::gather_v, input.view(), output.view(), caller, root); },
      detail::counts_of_output(output, counts));
}

[[gnu::flatten, gnu::hot]] void Group::scatter_v(ConstRecords input, Records output, Counts counts,
                                                 int root, const CallOptions& options,
                                                 Caller caller) const {
  submit_inline(
      *this, input.view(), output.view(), options.stream, caller,
      [&] { return move_call(Collective::scatter_v, input.view(), output.view(), caller, root); },
      detail::counts_of_input(input, counts));
}

[[gnu::flatten, gnu::hot]] void Group::barrier(const CallOptions& options, Caller caller) const {
  submit_inline(*this, {}, {}, options.stream, caller,
                [&] { return barrier_call(options, caller); });
}

[[gnu::flatten, gnu::hot]] void Group::send(ConstView input, Envelope to,
                                            const CallOptions& options, Caller caller) const {
  submit_inline(*this, input, {}, options.stream, caller,
                [&] { return send_call(input, to, caller); });
}

[[gnu::flatten, gnu::hot]] void Group::recv(View output, Envelope from, const CallOptions& options,
                                            Caller caller) const {
  submit_inline(*this, {}, output, options.stream, caller,
                [&] { return pairwise_call(Collective::recv, {}, kNobody, output, from, caller); });
}

[[gnu::flatten, gnu::hot]] void Group::exchange(ConstView input, Envelope to, View output,
                                                Envelope from, const CallOptions& options,
                                                Caller caller) const {
  submit_inline(*this, input, output, options.stream, caller, [&] {
    return pairwise_call(Collective::exchange, input, to, output, from, caller);
  });
}

}  // namespace meshard
