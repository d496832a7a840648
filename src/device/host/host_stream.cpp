#include "device/host/host_stream.hpp"

namespace meshard::detail {
namespace {

// Holds a stream back until a mark of another stream is reached. It needs no deadline, because the
// work that it waits for has one.
class WaitTask final : public Task {
 public:
  explicit WaitTask(StreamMark mark) : mark_(std::move(mark)) {}
  Progress poll(Poller /*poller*/) override { return mark_.poll(); }

 private:
  StreamMark mark_;
};

void wait_for_mark(Engine& engine, const StreamMark& mark) {
  mark.queue ? engine.wait_for(*mark.queue, mark.position) : engine.unpark();
}

}  // namespace

StreamMark HostEvent::mark() {
  const std::lock_guard lock(lock_);
  return mark_;
}

void HostEvent::set_mark(StreamMark mark) {
  const std::lock_guard lock(lock_);
  mark_ = std::move(mark);
}

bool HostEvent::reached() {
  // An application that polls this in a loop must see the work finish or fail, even without a
  // progress thread.
  try {
    engine_->unpark();
    if (!query()) engine_->advance_once();
    return query();
  } catch (...) {
    engine_->mark_failure_thrown();
    engine_->park();
    throw;
  }
}

void HostEvent::synchronize() { wait_for_mark(*engine_, mark()); }

HostStream::HostStream(std::shared_ptr<Engine> engine, std::string name, Kind kind)
    : DeviceStream(std::move(name)),
      engine_(std::move(engine)),
      queue_(kind == Kind::queued ? engine_->make_queue() : nullptr) {}

HostStream::~HostStream() {
  if (!queue_ || is_detached_) return;
  if (std::uncaught_exceptions() <= exceptions_at_birth_) {
    // Discarding the error loses nothing: the failed call's group stores it.
    engine_->swallow_failure_of([this] { synchronize(); });
  }
  abandon();
}

void HostStream::record(DeviceEvent& event) {
  engine_->unpark();
  try {
    if (queue_) queue_->throw_if_failed();
  } catch (...) {
    engine_->mark_failure_thrown();
    engine_->park();
    throw;
  }
  own(event).set_mark(end());
}

void HostStream::record_and_start(DeviceEvent& event) {
  own(event).set_mark(end());
  queue_->advance(Poller::caller);
}

void HostStream::wait(DeviceEvent& event) {
  StreamMark mark = own(event).mark();
  if (queue_) {
    submit(WaitTask(std::move(mark)));
    return;
  }
  engine_->check_running();
  wait_for_mark(*engine_, mark);
}

void HostStream::synchronize() { wait_for_mark(*engine_, end()); }

void HostStream::reserve(std::size_t operations) {
  if (queue_) queue_->reserve(operations);
}

void HostStream::cancel(const Error& cause) noexcept {
  // The application has asked for this failure, so it knows of it.
  if (queue_ && queue_->cancel(cause)) engine_->mark_failure_thrown();
}

void HostStream::abandon() noexcept {
  if (std::uncaught_exceptions() > 0) engine_->park();
  cancel(Error(ErrorCode::cancelled,
               "the work on stream \"" + name() + "\" was dropped because of an exception"));
}

HostEvent& HostStream::own(DeviceEvent& event) const {
  auto& host_event = static_cast<HostEvent&>(event);
  if (host_event.engine_ != engine_) {
    refuse("the event and stream \"{}\" come from different contexts", name());
  }
  return host_event;
}

StreamMark HostStream::end() const {
  return {.queue = queue_, .position = queue_ ? queue_->mark() : 0};
}

}  // namespace meshard::detail
