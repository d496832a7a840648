#pragma once

#include <string>
#include <string_view>

#include "core/trace.hpp"

// The Trace Event Format, which Perfetto opens: a rank is a process, and a track is a thread.

namespace meshard::detail {

inline constexpr std::string_view kTraceHead = "{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n";
inline constexpr std::string_view kBetweenEvents = ",\n";
inline constexpr std::string_view kTraceTail = "\n]}\n";

/// Turns a rank's clock into the time since the trace began.
struct TraceClock {
  Clock::time_point zero{};
  double rate = 1;

  [[nodiscard]] std::int64_t nanoseconds(Clock::time_point time) const;
};

/// One rank's events, of which there is at least one.
std::string trace_events(Trace::Contents contents, const TraceClock& clock, int rank,
                         std::string_view host);

}  // namespace meshard::detail
