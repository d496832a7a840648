#include "comm/group_state.hpp"

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "comm/host/host_transport.hpp"
#include "comm/runtime.hpp"
#include "core/fail.hpp"

namespace meshard::detail {

GroupState::GroupState(Runtime& runtime, Members members, MPI_Comm comm)
    : runtime_(runtime),
      members_(std::move(members)),
      setup_(comm, members_.ranks, members_.describe(), runtime.waiter()),
      starts_(2 * (members_.ranks.size() + 1)),
      enqueued_starts_(starts_.size()) {}

void GroupState::connect() {
  lane(Device::host).transport = std::make_unique<HostTransport>(runtime_, members_, setup_);
  if (GpuBackend* gpu = runtime_.gpu())
    lane(Device::cuda).transport = gpu->connect(members_, setup_);
  connected_ = true;
}

const Error* GroupState::failure() const {
  for (const Lane& each : lanes_) {
    if (const Error* cause = each.transport ? each.transport->failure() : nullptr) return cause;
  }
  // What a failed GPU has left in memory must not go on through the host's calls either.
  if (const Error* cause = runtime_.gpu() != nullptr ? runtime_.gpu()->failure() : nullptr)
    return cause;
  return late_mismatch_ ? &*late_mismatch_ : setup_.failure();
}

void GroupState::close(Device device, bool together) noexcept {
  if (lane(device).transport) lane(device).transport->close(together);
}

void GroupState::check_usable() const {
  runtime_.check_running();
  if (const Error* cause = failure()) throw Error(*cause);
}

SetupChannel& GroupState::setup() {
  check_usable();
  return setup_;
}

Transport& GroupState::transport(Device device) {
  check_usable();
  static_cast<void>(runtime_.device(device));
  return *lane(device).transport;
}

void GroupState::compare_calls() {
  try {
    lane(Device::host).transport->compare_calls();
  } catch (const Error& error) {
    late_mismatch_.emplace(error.code(), fmt::format("{}: {}", members_.describe(), error.what()));
  }
  constexpr std::string_view kEnding = "ending the context";
  const auto histories = setup_.gather(kEnding, mix(gpu_history_, lane(Device::host).calls));
  const auto balances = setup_.gather(kEnding, balance_);
  const auto other = std::adjacent_find(histories.begin(), histories.end(), std::not_equal_to());
  std::string fault;
  if (other != histories.end()) {
    fault = fmt::format("ranks {} and {} made different calls", members_.ranks[0],
                        members_.ranks[other - histories.begin() + 1]);
  } else if (std::accumulate(balances.begin(), balances.end(), std::uint64_t{0}) != 0) {
    fault = "a message was not received, or not with the count and dtype that it was sent with,";
  }
  if (fault.empty() || late_mismatch_) return;
  late_mismatch_.emplace(
      ErrorCode::mismatch,
      fmt::format("{} in {}, so its results cannot be trusted; MESHARD_LOG=debug "
                  "lists the calls",
                  fault, members_.describe()));
}

void GroupState::balance(const Call& call) {
  const auto hash = [&](int from, int to, std::size_t count, DType dtype) {
    return mix(mix(mix(mix(from, to), count), static_cast<int>(dtype)), 0);
  };
  const int self = members_.self;
  if (call.to != kNobody) balance_ += hash(self, call.to, call.input.count(), call.input.dtype());
  if (call.from != kNobody)
    balance_ -= hash(call.from, self, call.output.count(), call.output.dtype());
  // The host compares these as they travel.
  if (call.collective != Collective::all_to_all_v || call.input.device() == Device::host) return;
  const Slices sent = call.input_slices(members_.size());
  const Slices received = call.output_slices(members_.size());
  for (int peer = 0; peer < members_.size(); ++peer) {
    balance_ += hash(self, peer, sent.count(peer), {}) - hash(peer, self, received.count(peer), {});
  }
}

void GroupState::check_places(const Call& call, const DeviceStream& stream) const {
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

void GroupState::submit(Call&& call, DeviceStream* stream, const UnevenCounts& counts) {
  const bool blocking = stream == nullptr;
  if (!blocking && stream != &runtime_.host().caller_stream()) call.stream = stream->name();
  try {
    check_usable();
    std::vector<std::size_t>* starts = &starts_;
    // Only the host reads them after the call is enqueued.
    if (!call.stream.empty() && stream->device() == Device::host &&
        counts.of_input.size() + counts.of_output.size() > 0) {
      std::shared_ptr own = enqueued_starts_.take();
      starts = own.get();
      call.kept_starts = std::move(own);
    }
    check_arguments(call, counts, *starts, members_.self, members_.size());
    if (blocking && call.input.device() == Device::host && runtime_.gpu() == nullptr) {
      stream = &runtime_.host().caller_stream();
    } else {
      if (blocking) stream = &runtime_.device(call.input.device()).caller_stream();
      check_places(call, *stream);
    }
  } catch (const Error& error) {
    // Throwing from a visit rests the progress thread.
    const Engine::Visit visit(runtime_.engine());
    if (error.code() != ErrorCode::invalid_argument) throw;
    refuse("{}: {}", members_.describe(call), error.what());
  }
  const Device device = call.input.device();
  call.sign(members_.size());
  if (call.collective >= Collective::all_to_all_v) balance(call);
  if (!is_pairwise(call.collective)) {
    call.number = ++lane(device).calls;
    if (device == Device::cuda) gpu_history_ = call.hash(gpu_history_);
  }
  if (runtime_.log().shows(LogLevel::debug)) log(call, *stream);
  lane(device).transport->launch(call, *stream);
  // The host's caller stream has done the work already.
  if (blocking && device != Device::host) stream->synchronize();
}

void GroupState::log(const Call& call, const DeviceStream& stream) const {
  runtime_.log().write(LogLevel::debug, "{} on {}, stream \"{}\": {}{}{}",
                       call.number != 0 ? fmt::format("call {}", call.number) : "a message",
                       members_.describe(), stream.name(), describe(call.signature),
                       call.subject.empty() ? "" : " for ", call.subject);
}

}  // namespace meshard::detail
