#include "comm/api/context_state.hpp"
#include "core/access.hpp"
#include "meshard/trace.hpp"

namespace meshard {

TraceRange::TraceRange(const Context& context, std::string_view name) {
  const std::shared_ptr<detail::ContextState>& state = detail::Access::pointer(context);
  trace_ = {state, &state->rank().trace()};
  const detail::Trace::OpenRange range = trace_->open(name);
  start_ = range.start;
  name_ = range.name;
}

TraceRange::~TraceRange() { trace_->close({.start = start_, .name = name_}); }

}  // namespace meshard
