#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string_view>

#include "meshard/context.hpp"

namespace meshard {

namespace detail {
class Trace;
}  // namespace detail

/// Marks its lifetime in the timeline that MESHARD_TRACE asks for, and with Device::cuda as an NVTX
/// range. Without either it does nothing. Local; it ends on the thread that made it.
class MESHARD_API TraceRange {
 public:
  /// The name is copied, up to 255 bytes.
  [[nodiscard]] TraceRange(const Context& context, std::string_view name);
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();

 private:
  std::shared_ptr<detail::Trace> trace_;
  std::chrono::steady_clock::time_point start_;
  std::uint32_t name_ = 0;
};

}  // namespace meshard
