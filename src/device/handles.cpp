// The public handles of what a device makes.

#include "core/access.hpp"
#include "device/device.hpp"
#include "meshard/buffer.hpp"
#include "meshard/stream.hpp"

namespace meshard {

using detail::Access;

namespace {

void check_same_device(const Stream& stream, const Event& event) {
  const Device of_event = Access::state(event).device();
  if (of_event != stream.device()) {
    detail::refuse("stream \"{}\" is a {} stream, but the event is a {} event", stream.name(),
                   name_of(stream.device()), name_of(of_event));
  }
}

}  // namespace

void detail::check_stream_name(const std::string& name) {
  if (name.empty()) refuse("a stream needs a name, for errors and logs to use");
}

bool Event::reached() const {
  if (!Access::state(*this).reached()) return false;
  state_->throw_deferred_error();
  return true;
}

void Event::synchronize() const {
  Access::state(*this).synchronize();
  state_->throw_deferred_error();
}

const std::string& Stream::name() const { return Access::state(*this).name(); }
Device Stream::device() const { return Access::state(*this).device(); }

void Stream::record(const Event& event) const {
  check_same_device(*this, event);
  state_->record(Access::state(event));
}

void Stream::wait(const Event& event) const {
  check_same_device(*this, event);
  state_->wait(Access::state(event));
}

void Stream::synchronize() const {
  Access::state(*this).synchronize();
  state_->throw_deferred_error();
}

void Stream::cancel() const {
  Access::state(*this).cancel(
      Error(ErrorCode::cancelled, "the work on stream \"" + name() + "\" was cancelled"));
}

View Buffer::view() const& { return state_ ? state_->view() : View(); }

}  // namespace meshard
