// The public handles of what a device makes.

#include "core/access.hpp"
#include "device/device.hpp"
#include "meshard/buffer.hpp"
#include "meshard/stream.hpp"

namespace meshard {

using detail::Access;

bool Event::reached() const { return Access::state(*this).reached(); }
void Event::synchronize() const { Access::state(*this).synchronize(); }

const std::string& Stream::name() const { return Access::state(*this).name(); }
void Stream::record(const Event& event) const { Access::state(*this).record(Access::state(event)); }
void Stream::wait(const Event& event) const { Access::state(*this).wait(Access::state(event)); }
void Stream::synchronize() const { Access::state(*this).synchronize(); }

View Buffer::view() const& { return state_ ? state_->view() : View(); }

}  // namespace meshard
