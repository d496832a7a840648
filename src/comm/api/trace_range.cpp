#include "comm/api/runtime.hpp"
#include "core/access.hpp"
#include "meshard/trace.hpp"

namespace meshard {

TraceRange::TraceRange(const Context& context, std::string_view name) {
  const std::shared_ptr<detail::Runtime>& runtime = detail::Access::pointer(context);
  trace_ = {runtime, &runtime->trace()};
  const detail::Trace::OpenRange range = trace_->open(name);
  start_ = range.start;
  name_ = range.name;
}

TraceRange::~TraceRange() { trace_->close({.start = start_, .name = name_}); }

}  // namespace meshard
