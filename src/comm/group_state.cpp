#include "comm/group_state.hpp"

#include <algorithm>
#include <functional>
#include <utility>

#include "comm/host/host_transport.hpp"
#include "comm/runtime.hpp"
#include "core/fail.hpp"

namespace meshard::detail {

GroupState::GroupState(Runtime& runtime, Members members, MPI_Comm comm)
    : runtime_(runtime),
      members_(std::move(members)),
      setup_(comm, members_.ranks, members_.describe(), runtime.waiter()) {}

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
  return gpu_mismatch_ ? &*gpu_mismatch_ : setup_.failure();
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

void GroupState::compare_gpu_calls() {
  const std::vector<std::uint64_t> all = setup_.gather("ending the context", gpu_history_);
  const auto other = std::adjacent_find(all.begin(), all.end(), std::not_equal_to());
  if (other == all.end()) return;
  gpu_mismatch_.emplace(
      ErrorCode::mismatch,
      fmt::format("ranks {} and {} made different calls on their GPUs in {}, so its results cannot "
                  "be trusted; MESHARD_LOG=debug lists the calls",
                  members_.ranks[0], members_.ranks[other - all.begin() + 1], members_.describe()));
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

void GroupState::submit(Call call, DeviceStream* stream) {
  const bool blocking = stream == nullptr;
  if (!blocking && stream != &runtime_.host().caller_stream()) call.stream = stream->name();
  try {
    check_usable();
    check_arguments(call, members_.self, members_.size());
    if (blocking) stream = &runtime_.device(call.input.device()).caller_stream();
    check_places(call, *stream);
  } catch (const Error& error) {
    // Throwing from a visit rests the progress thread.
    const Engine::Visit visit(runtime_.engine());
    if (error.code() != ErrorCode::invalid_argument) throw;
    refuse("{}: {}", members_.describe(call), error.what());
  }
  Lane& own = lane(stream->device());
  call.number = ++own.calls;
  if (const Log& log = runtime_.log(); log.shows(LogLevel::debug)) {
    log.write(LogLevel::debug, "call {} on {}, stream \"{}\": {}{}{}", call.number,
              members_.describe(), stream->name(), describe(call.signature()),
              call.subject.empty() ? "" : " for ", call.subject);
  }
  if (stream->device() == Device::cuda) gpu_history_ = call.hash(gpu_history_);
  own.transport->launch(call, *stream);
  // The host's caller stream has done the work already.
  if (blocking && stream->device() != Device::host) stream->synchronize();
}

}  // namespace meshard::detail
