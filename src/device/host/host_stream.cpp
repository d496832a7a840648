#include "device/host/host_stream.hpp"

namespace meshard::detail {
namespace {

// It needs no deadline, because the work that it waits for has one.
class WaitTask final : public Task {
 public:
  explicit WaitTask(StreamMark mark) : mark_(std::move(mark)) {}
  Progress poll(Poller /*poller*/) override { return mark_.poll(); }

 private:
  StreamMark mark_;
};

}  // namespace

bool HostEvent::reached() {
  Engine::ProgressGuard guard(*engine_);
  // A loop around this call must finish, or hear why it cannot, even without a progress thread.
  try {
    if (mark_.poll() != Progress::done) guard.advance_once();
    return mark_.poll() == Progress::done;
  } catch (...) {
    engine_->note_failure_thrown();
    throw;
  }
}

void HostEvent::synchronize() {
  Engine::ProgressGuard guard(*engine_);
  guard.wait([mark = mark_] { return mark.poll(); });
}

HostStream::HostStream(std::shared_ptr<Engine> engine, std::string name, Kind kind)
    : DeviceStream(std::move(name)), engine_(std::move(engine)) {
  if (kind == Kind::caller) return;
  queue_ = std::make_shared<TaskQueue>();
  const Engine::ProgressGuard guard(*engine_);
  engine_->attach(*queue_);
}

HostStream::~HostStream() {
  if (!queue_) return;
  if (std::uncaught_exceptions() <= exceptions_at_birth_) {
    // The work's group keeps the error.
    engine_->swallow_failure_of([this] { synchronize(); });
  }
  abandon();
  const Engine::ProgressGuard guard(*engine_);
  engine_->detach(*queue_);
}

void HostStream::record(DeviceEvent& event) {
  const Engine::ProgressGuard guard(*engine_);
  if (queue_ && queue_->has_failed()) {
    engine_->note_failure_thrown();
    queue_->throw_if_failed();
  }
  own(event).mark_ = end();
}

void HostStream::wait(DeviceEvent& event) {
  StreamMark mark;
  {
    const Engine::ProgressGuard guard(*engine_);
    mark = own(event).mark_;
  }
  submit(WaitTask(std::move(mark)));
}

void HostStream::synchronize() {
  Engine::ProgressGuard guard(*engine_);
  guard.wait([mark = end()] { return mark.poll(); });
}

void HostStream::reserve(std::size_t operations) {
  const Engine::ProgressGuard guard(*engine_);
  if (queue_) queue_->reserve(operations);
}

void HostStream::abandon() noexcept {
  const Engine::ProgressGuard guard(*engine_);
  if (!queue_ || queue_->idle()) return;
  // The application knows of its own exception.
  engine_->note_failure_thrown();
  queue_->cancel(Error(ErrorCode::cancelled, "the work on stream \"" + name() +
                                                 "\" was dropped because of an exception"));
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
