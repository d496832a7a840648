#include "meshard/request.hpp"

#include "comm/api/request_state.hpp"
#include "core/access.hpp"

namespace meshard {

using detail::Access;

// Each method works on a copy of the pointer, because a callback may drop the last handle.

bool Request::test() const { return !state_ || std::shared_ptr(state_)->test(); }

void Request::wait() const {
  if (state_) std::shared_ptr(state_)->wait();
}

Event Request::event() const { return Access::make<Event>(Access::state(*this).event()); }

void Request::then(Callback callback) const {
  if (state_) {
    std::shared_ptr(state_)->then(std::move(callback));
  } else if (callback) {
    callback(nullptr);
  }
}

void Request::keep_owner(std::shared_ptr<const void> owner) const {
  if (state_) std::shared_ptr(state_)->keep(std::move(owner));
}

void Request::detach() const {
  if (state_) std::shared_ptr(state_)->detach();
}

void Request::cancel() const {
  if (state_) std::shared_ptr(state_)->cancel(/*is_unwinding=*/false);
}

}  // namespace meshard
