#include "core/trace_json.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

namespace meshard::detail {
namespace {

std::string json_string(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

/// Exact, so that a span that ends with its parent still lies inside it.
std::string microseconds(std::int64_t nanoseconds) {
  return fmt::format("{}.{:03}", nanoseconds / 1000, nanoseconds % 1000);
}

/// Spans of one row must nest. Those of two threads, or of two streams of one name, may not, and
/// then the track takes more rows.
class TrackRows {
 public:
  struct Row {
    int id = 0;
    std::vector<std::int64_t> open_until{};
  };

  /// Spans come by their starts, longest first. A new row has the id 0.
  Row& place(Trace::Name track, std::int64_t start, std::int64_t end) {
    std::vector<Row>& rows = rows_[track];
    auto row = rows.begin();
    for (; row != rows.end(); ++row) {
      std::vector<std::int64_t>& open = row->open_until;
      while (!open.empty() && open.back() <= start) open.pop_back();
      if (open.empty() || end <= open.back()) break;
    }
    Row& found = row != rows.end() ? *row : rows.emplace_back();
    found.open_until.push_back(end);
    return found;
  }

 private:
  std::map<Trace::Name, std::vector<Row>> rows_;
};

}  // namespace

std::int64_t TraceClock::nanoseconds(Clock::time_point time) const {
  const std::chrono::duration<double, std::nano> since = time - zero;
  return std::max<std::int64_t>(std::llround(since.count() * rate), 0);
}

std::string trace_events(Trace::Contents contents, const TraceClock& clock, int rank,
                         std::string_view host) {
  std::string title = fmt::format("rank {} (host {})", rank, host);
  if (contents.dropped > 0) title += fmt::format(", without its first {} events", contents.dropped);
  std::string text =
      fmt::format(R"({{"ph":"M","name":"process_name","pid":{},"args":{{"name":{}}}}})", rank + 1,
                  json_string(title));
  for (std::string& name : contents.names) name = json_string(name);
  std::ranges::sort(contents.spans, [](const Trace::Span& first, const Trace::Span& second) {
    return std::pair(first.start, second.end) < std::pair(second.start, first.end);
  });

  TrackRows rows;
  int rows_made = 0;
  for (const Trace::Span& span : contents.spans) {
    const std::int64_t start = clock.nanoseconds(span.start);
    const std::int64_t end = std::max(start, clock.nanoseconds(span.end));
    TrackRows::Row& row = rows.place(span.track, start, end);
    if (row.id == 0) {
      row.id = ++rows_made;
      text += fmt::format(
          R"({}{{"ph":"M","name":"thread_name","pid":{},"tid":{},"args":{{"name":{}}}}})",
          kBetweenEvents, rank + 1, row.id, contents.names[span.track]);
    }
    // Not fmt::format_to, which clang 19 cannot link against a fmt 9 that GCC built.
    text += fmt::format(R"({}{{"ph":"X","name":{},"pid":{},"tid":{},"ts":{},"dur":{})",
                        kBetweenEvents, contents.names[span.name], rank + 1, row.id,
                        microseconds(start), microseconds(end - start));
    if (span.group != 0) {
      text += fmt::format(R"(,"args":{{"group":{},"call":{},"bytes":{},"for":{}}})",
                          contents.names[span.group], span.number, span.bytes,
                          contents.names[span.subject]);
    }
    text += '}';
  }
  return text;
}

}  // namespace meshard::detail
