#include "comm/api/group_state.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "comm/algorithms/host/host_backend.hpp"
#include "comm/api/runtime.hpp"
#include "comm/diagnostics/lateness.hpp"
#include "comm/diagnostics/launch_check.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {

GroupState::GroupState(Runtime& runtime, Members members, Scope& scope, MPI_Comm comm)
    : runtime_(runtime),
      members_(std::move(members)),
      scope_(scope),
      bootstrap_(comm, runtime.waiter(scope)),
      starts_(2 * (members_.ranks.size() + 1)),
      enqueued_starts_(starts_.size()),
      race_error_(ErrorCode::misuse,
                  fmt::format("rank {}: two threads made calls on {} at once, so they may have met "
                              "the wrong calls of other ranks; "
                              "equal meshes share their groups, so give each thread's mesh other "
                              "axis names, or take turns",
                              runtime.topology().rank, members_.describe())) {}

void GroupState::connect() {
  call_kind(Device::host).backend = std::make_unique<HostBackend>(runtime_, members_, bootstrap_);
  if (GpuContext* gpu = runtime_.gpu())
    call_kind(Device::cuda).backend = gpu->connect(members_, bootstrap_);
  connected_ = true;
}

const Error* GroupState::failure() const {
  if (user_.has_raced()) return &race_error_;
  for (const Calls& each : calls_) {
    if (const Error* cause = each.backend ? each.backend->failure() : nullptr) return cause;
  }
  // What a failed GPU has left in memory must not go on through the host's calls either.
  if (const Error* cause = runtime_.gpu() != nullptr ? runtime_.gpu()->failure() : nullptr)
    return cause;
  return failed_comparison_ ? &*failed_comparison_ : bootstrap_.failure();
}

void GroupState::close(Device device, bool together) noexcept {
  if (call_kind(device).backend) call_kind(device).backend->close(together);
}

void GroupState::check_usable() const {
  runtime_.check_running();
  if (const Error* cause = failure()) {
    runtime_.engine().note_failure_thrown();
    throw Error(*cause);
  }
}

Bootstrap& GroupState::bootstrap() {
  check_usable();
  withdraw_refusal();
  return bootstrap_;
}

Lateness GroupState::lateness() {
  return find_lateness(scope_.counters, bootstrap(), members_.self, members_.size());
}

Backend& GroupState::backend(Device device) {
  check_usable();
  static_cast<void>(runtime_.device(device));
  return *call_kind(device).backend;
}

void GroupState::compare_calls() {
  Watchdog& watchdog = runtime_.watchdog();
  try {
    call_kind(Device::host).backend->compare_calls();
  } catch (const Error& error) {
    failed_comparison_ = watchdog.with_record(
        prefixed(members_.describe(), watchdog.with_sources(error, /*may_call_mpi=*/true)));
  }
  const auto histories = bootstrap_.gather(kEndingTheContext, call_kind(Device::host).made);
  const auto balances = bootstrap_.gather(kEndingTheContext, balance_);
  const auto other = std::adjacent_find(histories.begin(), histories.end(), std::not_equal_to());
  std::string fault;
  if (other != histories.end()) {
    fault = fmt::format("ranks {} and {} made different calls", members_.ranks[0],
                        members_.ranks[other - histories.begin() + 1]);
  } else if (std::accumulate(balances.begin(), balances.end(), std::uint64_t{0}) != 0) {
    fault = "a message was not received, or not with the count and dtype that it was sent with,";
  }
  if (fault.empty() || failed_comparison_) return;
  failed_comparison_ = watchdog.with_record(
      {ErrorCode::mismatch,
       fmt::format("{} in {}, so its results cannot be trusted; MESHARD_FLIGHT_RECORD keeps each "
                   "rank's calls",
                   fault, members_.describe())});
}

void GroupState::check_places(const TrackedCall& call, const DeviceStream& stream) const {
  const Device device = call.input.device();
  if (stream.device() != device) {
    refuse("the buffers are {} memory, but the stream is a {} stream", name_of(device),
           name_of(stream.device()));
  }
  if (!runtime_.device(device).owns(stream)) refuse("the stream comes from another context");
  stream.refuse_capture(name_of(call.collective));
  runtime_.check_place(call.input, "input");
  runtime_.check_place(call.output, "output");
}

DeviceStream& GroupState::check_call(TrackedCall& call, DeviceStream* stream,
                                     const UnevenCounts& counts) {
  check_usable();
  std::vector<std::size_t>* starts = &starts_;
  // Only the host reads them after the call is enqueued.
  if (!call.site.stream.empty() && stream->device() == Device::host &&
      counts.of_input.size() + counts.of_output.size() > 0) {
    std::shared_ptr own = enqueued_starts_.take();
    starts = own.get();
    call.kept_starts = std::move(own);
  }
  check_arguments(call, counts, *starts, members_.self, members_.size());
  if (stream == nullptr && call.input.device() == Device::host && runtime_.gpu() == nullptr) {
    return runtime_.host().caller_stream();
  }
  if (stream == nullptr) stream = &runtime_.device(call.input.device()).caller_stream();
  check_places(call, *stream);
  return *stream;
}

void GroupState::refuse_call(TrackedCall& call, const Error& error) {
  // Throwing from a visit rests the progress thread.
  const Engine::ProgressGuard guard(runtime_.engine());
  check_usable();
  const Error refusal = error.code() == ErrorCode::invalid_argument
                            ? prefixed(members_.describe(call, call.site), error)
                            : error;
  call.signature.collective = call.collective;
  runtime_.watchdog().recorder().add(scope_, call, Stage::refused);
  announce_refusal(refusal, is_pairwise(call.collective));
  throw Error(refusal);
}

void GroupState::announce_refusal(const Error& error, bool pairwise) {
  if (runtime_.has_ended()) return;
  stands_refused_ = true;
  runtime_.watchdog().announce_refusal(
      scope_, pairwise ? Refusals::Reach::messages : Refusals::Reach::collectives, error.what());
}

void GroupState::withdraw_refusal() {
  if (std::exchange(stands_refused_, false) && !runtime_.has_ended())
    runtime_.watchdog().withdraw_refusal(scope_);
}

std::uint16_t GroupState::hash_of_file(const Caller& caller) {
  if (caller.file_name() != last_file_.first) {
    last_file_ = {caller.file_name(),
                  static_cast<std::uint16_t>(fingerprint(file_of(caller)) >> 24)};
  }
  return last_file_.second;
}

void GroupState::refuse_two_threads() {
  runtime_.engine().note_failure_thrown();
  if (!race_is_announced_.exchange(true) && !runtime_.has_ended()) {
    runtime_.watchdog().announce_refusal(scope_, Refusals::Reach::collectives, race_error_.what());
  }
  throw Error(race_error_);
}

void GroupState::submit(const Call& call, const CallSite& site, DeviceStream* stream,
                        const UnevenCounts& counts) {
  submit(TrackedCall{call, site}, stream, counts);
}

void GroupState::submit(TrackedCall&& call, DeviceStream* stream, const UnevenCounts& counts) {
  user_.run([&] { submit_alone(call, stream, counts); }, [this] { refuse_two_threads(); });
}

void GroupState::submit_alone(TrackedCall& call, DeviceStream* stream, const UnevenCounts& counts) {
  const bool blocking = stream == nullptr;
  if (!blocking && stream != &runtime_.host().caller_stream()) call.site.stream = stream->name();
  try {
    stream = &check_call(call, stream, counts);
  } catch (const Error& error) {
    refuse_call(call, error);
  }
  withdraw_refusal();
  const Device device = call.input.device();
  call.hints.is_blocking = call.site.stream.empty();
  call.sign(members_.size(), call.site);
  call.signature.file = hash_of_file(call.site.caller);
  if (call.collective >= Collective::all_to_all_v) {
    balance_ += call.balance(members_.self, members_.size());
  }
  if (!is_pairwise(call.collective)) call.number = ++call_kind(device).made;
  call.record = &runtime_.watchdog().recorder().add(scope_, call);
  scope_.counters.count_call(call.record->operation.bytes);
  if (runtime_.log().shows(LogLevel::debug)) log(call, *stream);
  if (device == Device::host) {
    // The caller's stream does the work at once.
    call_kind(device).backend->launch(call, *stream);
    return;
  }
  try {
    launch_on_gpu(call, *stream);
  } catch (...) {
    runtime_.engine().note_failure_thrown();
    throw;
  }
  if (blocking) stream->synchronize();
}

void GroupState::launch_on_gpu(const TrackedCall& call, DeviceStream& stream) {
  Watchdog& watchdog = runtime_.watchdog();
  try {
    if (runtime_.settings().check) compare_before_launch(call, members_, bootstrap_);
  } catch (const Error& error) {
    const Error cause =
        prefixed(members_.describe(call, call.site), watchdog.with_sources(error, true));
    watchdog.recorder().give_up(*call.record);
    throw Error(failed_comparison_.emplace(watchdog.with_record(cause)));
  }
  const Profiled range(watchdog.trace(), name_of(call.collective), scope_.label);
  call_kind(Device::cuda).backend->launch(call, stream);
}

void GroupState::log(const TrackedCall& call, const DeviceStream& stream) const {
  runtime_.log().write(
      LogLevel::debug, "{} on {}, stream \"{}\": {}{}{}, by {}",
      call.number != 0 ? fmt::format("call {}", call.number) : "a message", members_.describe(),
      stream.name(), describe(call.signature), call.site.subject.empty() ? "" : " for ",
      call.site.subject,
      name_of(calls_[static_cast<std::size_t>(call.input.device())].backend->algorithm_for(call)));
}

}  // namespace meshard::detail
