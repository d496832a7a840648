#include "comm/group_state.hpp"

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
  transport_ = std::make_unique<HostTransport>(runtime_, members_, setup_);
}

const Error* GroupState::failure() const {
  const Error* of_a_call = transport_ ? transport_->failure() : nullptr;
  return of_a_call != nullptr ? of_a_call : setup_.failure();
}

void GroupState::close() noexcept {
  if (transport_) transport_->close();
}

void GroupState::check_usable() const {
  runtime_.check_running();
  if (const Error* cause = failure()) throw Error(*cause);
}

SetupChannel& GroupState::setup() {
  check_usable();
  return setup_;
}

Transport& GroupState::transport() {
  check_usable();
  return *transport_;
}

void GroupState::submit(Call call, DeviceStream& stream) {
  if (&stream != &runtime_.device().caller_stream()) call.stream = stream.name();
  try {
    check_usable();
    check_arguments(call, members_.self, members_.size());
    if (!transport_->accepts(stream)) refuse("the stream comes from another context");
  } catch (const Error& error) {
    // Throwing from a visit rests the progress thread.
    const Engine::Visit visit(runtime_.engine());
    if (error.code() != ErrorCode::invalid_argument) throw;
    refuse("{}: {}", members_.describe(call), error.what());
  }
  call.number = ++calls_;
  if (const Log& log = runtime_.log(); log.shows(LogLevel::debug)) {
    log.write(LogLevel::debug, "call {} on {}, stream \"{}\": {}{}{}", call.number,
              members_.describe(), stream.name(), describe(call.signature()),
              call.subject.empty() ? "" : " for ", call.subject);
  }
  transport_->launch(call, stream);
}

}  // namespace meshard::detail
