// The rounds of a redistribution, in stream order.

#include <algorithm>

#include "core/text.hpp"
#include "kernels/launch.hpp"
#include "layout/aliasing.hpp"
#include "tensor/mover.hpp"

namespace meshard::detail {
namespace {

bool are_even(Counts counts) {
  return std::ranges::adjacent_find(counts, std::not_equal_to()) == counts.end();
}

}  // namespace

Mover::Form::Form(const TensorState& tensor)
    : print(tensor.print), strides(tensor.strides), text(tensor.describe_form()) {}

void Mover::check_fit(const TensorState& source, const TensorState& target,
                      const DeviceStream* stream) const {
  const auto check_form = [&](std::string_view role, const TensorState& tensor, const Form& form) {
    if (&tensor.environment() != environment_.get())
      refuse("the {} comes from another context", role);
    if (tensor.print == form.print && tensor.strides == form.strides) return;
    const Form given(tensor);
    refuse("the {} is {}; but the plan is for {}", role, given.text,
           given.text == form.text ? "those ranks in another order" : form.text);
  };
  check_form("source", source, source_form_);
  check_form("target", target, target_form_);
  target.check_writable();
  const View from = source.view();
  const View to = target.view();
  if (source.count > 0 && target.count > 0 && overlap(from, to) &&
      !(may_be_in_place_ && from.data() == to.data())) {
    const std::optional shares = share_bytes({from, source.box.shape, source.strides},
                                             {to, target.box.shape, target.strides});
    if (shares != false) {
      refuse("the source's memory and the target's overlap, {}; give the target its own",
             shares ? "and share an element"
                    : "with strides too unlike to show that they share no element");
    }
  }
  if (stream == nullptr) return;
  if (stream->device() != device_) {
    refuse("the tensors are {} memory, but the stream is a {} stream", name_of(device_),
           name_of(stream->device()));
  }
  if (!environment_->device(device_).owns(*stream)) refuse("the stream comes from another context");
}

void Mover::check(const TensorState& source, const TensorState& target, const DeviceStream* stream,
                  Caller caller) const {
  try {
    check_fit(source, target, stream);
  } catch (const Error& error) {
    environment_->park_progress_thread();
    std::string call = fmt::format("rank {}: a redistribution", source.rank());
    if (caller.line() != 0) call += fmt::format(" at {}:{}", file_of(caller), caller.line());
    throw prefixed(call, error);
  }
}

void Mover::check_or_announce(const TensorState& source, const TensorState& target,
                              const DeviceStream* stream, Caller caller) const {
  try {
    check(source, target, stream, caller);
  } catch (const Error& error) {
    for (Communicator* group : {adders_.get(), movers_.get()}) {
      if (group != nullptr) group->announce_refusal(error);
    }
    throw;
  }
}

void Mover::run(const TensorState& source, const TensorState& target, DeviceStream* stream,
                Caller caller) {
  check_or_announce(source, target, stream, caller);
  const Round first{
      .stream = stream != nullptr ? *stream : environment_->device(device_).caller_stream(),
      .source = source.view(),
      .target = target.view(),
      .caller = caller};
  // It throws for a capture that the work cannot be part of.
  static_cast<void>(first.stream.capture("a redistribution"));
  const bool queues_tasks = stream != nullptr && device_ == Device::host;
  if (queues_tasks) make_room_in(*stream);

  first.stream.wait(*last_run_);
  try {
    enqueue(first);
  } catch (...) {
    if (!queues_tasks) throw;
    // What was enqueued before the error must be waited for too.
    stream->record(*last_run_);
    environment_->park_progress_thread();
    throw;
  }
  first.stream.record(*last_run_);
  if (stream == nullptr) first.stream.synchronize();
}

Mover::~Mover() {
  try {
    if (has_queued_tasks_) last_run_->synchronize();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the stream keeps the error.
  }
}

void Mover::make_room_in(DeviceStream& stream) {
  has_queued_tasks_ = true;
  stream.reserve(2 + (rounds_ * (5 + (results_.empty() ? 0 : sends_.stretches()))));
  for (Communicator* group : {adders_.get(), movers_.get()}) {
    if (group != nullptr) group->reserve_uneven(adders_ == movers_ ? 2 * rounds_ : rounds_);
  }
}

void Mover::enqueue(Round round) {
  const kernels::Launcher& launcher = kernels::launcher_for(round.stream);
  launcher.copy_boxes(round.stream, {}, round.target, zeroed_, 0);
  for (; round.number < rounds_; ++round.number) {
    if (adders_ != nullptr) reduce(round);
    if (movers_ != nullptr) pass_on(round);
    receives_.copy(round.stream, round.number, round.target);
    if (round.source.data() != round.target.data()) {
      launcher.copy_boxes(round.stream, round.source, round.target, kept_, round.number);
    }
  }
}

void Mover::submit(Communicator& group, const Round& round, Call call,
                   const UnevenCounts& counts) const {
  if (overlap(call.output, round.target)) call.hints.whole_output_bytes = round.target.bytes();
  call.order = order_;
  group.submit(call, {.subject = "a redistribution", .caller = round.caller}, &round.stream,
               counts);
}

void Mover::reduce(const Round& round) {
  terms_.copy(round.stream, round.number, round.source);
  Call call{.collective = Collective::all_reduce,
            .input = terms_.view_in(round.number, round.source),
            .op = op_,
            .divisor = divisor_};
  const Counts counts = terms_.counts();
  call.output = move_ == TransferKind::reduce_and_exchange
                    ? sums_.slice(0, counts[adders_->members().self])
                    : receives_.view_in(round.number, round.target);
  const bool uneven = move_ != TransferKind::all_reduce && !are_even(counts);
  if (move_ != TransferKind::all_reduce) {
    call.collective = uneven ? Collective::reduce_scatter_v : Collective::reduce_scatter;
  }
  submit(*adders_, round, call, {.of_input = uneven ? counts : Counts()});
}

void Mover::pack_results(const Round& round, View packed) {
  std::size_t listed = 0;
  std::size_t start = 0;
  terms_.for_each(round.number, [&](int member, std::size_t /*result*/, std::size_t count) {
    if (member != adders_->members().self) return;
    results_[listed++] = sums_.slice(start, count);
    start += count;
  });
  start = 0;
  sends_.for_each(round.number, [&](int /*member*/, std::size_t result, std::size_t count) {
    kernels::launcher_for(round.stream)
        .cast(round.stream, results_[result], packed.slice(start, count));
    start += count;
  });
}

void Mover::pass_on(const Round& round) {
  const View input = sends_.view_in(round.number, round.source);
  if (move_ == TransferKind::reduce_and_exchange) {
    pack_results(round, input);
  } else {
    sends_.copy(round.stream, round.number, round.source);
  }
  Call call{.collective = Collective::broadcast,
            .input = input,
            .output = receives_.view_in(round.number, round.target),
            .root = root_};
  UnevenCounts counts;
  if (move_ == TransferKind::all_gather) {
    if (!are_even(receives_.counts())) counts.of_output = receives_.counts();
    call.collective = counts.of_output.empty() ? Collective::all_gather : Collective::all_gather_v;
  } else if (move_ != TransferKind::broadcast) {
    call.collective = Collective::all_to_all_v;
    counts = {sends_.counts(), receives_.counts()};
  }
  submit(*movers_, round, call, counts);
}

}  // namespace meshard::detail
