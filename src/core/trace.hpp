#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "core/deadline.hpp"

namespace meshard::detail {

/// The track of blocking calls and of ranges.
inline constexpr std::string_view kCallerTrack = "caller";

/// One rank's part of the timeline, in bounded memory. Any thread may use it.
class Trace {
 public:
  /// An index into Contents::names. 0 is the empty name.
  using Name = std::uint32_t;

  struct Span {
    Clock::time_point start;
    Clock::time_point end;
    Name track = 0;
    Name name = 0;
    Name group = 0;  ///< Only a collective has one, and the fields below.
    Name subject = 0;
    std::uint64_t number = 0;
    std::uint64_t bytes = 0;
  };

  struct Contents {
    std::vector<std::string> names;
    std::vector<Span> spans;
    std::uint64_t dropped = 0;
  };

  /// A profiler that hears of ranges, whether or not the trace is on.
  struct Profiler {
    void (*push)(const char* name) = nullptr;
    void (*pop)() = nullptr;
  };

  // Both come before any other thread uses the trace.
  void turn_on(std::size_t most_spans);
  void attach(Profiler profiler) { profiler_ = profiler; }

  [[nodiscard]] bool is_on() const { return most_spans_ > 0; }

  /// Long texts are cut, and beyond many thousand all new ones share a name.
  Name intern(std::string_view text) noexcept;

  /// Once the trace is full, the oldest span makes room.
  void add(const Span& span);

  [[nodiscard]] Contents contents() const;

  /// Ranges nest on each thread. The name is the two texts with a blank between.
  struct OpenRange {
    Clock::time_point start{};
    Name name = 0;
  };
  OpenRange open(std::string_view name, std::string_view more = {});
  void close(const OpenRange& range) noexcept;

  void push(std::string_view name, std::string_view more = {}) const;
  void pop() const noexcept {
    if (profiler_.pop != nullptr) profiler_.pop();
  }

 private:
  Profiler profiler_;
  std::size_t most_spans_ = 0;
  Name caller_track_ = 0;
  mutable std::mutex mutex_;
  std::map<std::string, Name, std::less<>> names_;
  std::vector<Span> spans_;
  std::uint64_t added_ = 0;
};

/// A range for as long as a scope lasts.
class Traced {
 public:
  Traced(Trace& trace, std::string_view name, std::string_view more = {})
      : trace_(trace), range_(trace.open(name, more)) {}
  Traced(const Traced&) = delete;
  Traced& operator=(const Traced&) = delete;
  ~Traced() { trace_.close(range_); }

 private:
  Trace& trace_;
  Trace::OpenRange range_;
};

/// The same for one that only the profiler sees.
class Profiled {
 public:
  Profiled(const Trace& trace, std::string_view name, std::string_view more) : trace_(trace) {
    trace.push(name, more);
  }
  Profiled(const Profiled&) = delete;
  Profiled& operator=(const Profiled&) = delete;
  ~Profiled() { trace_.pop(); }

 private:
  const Trace& trace_;
};

}  // namespace meshard::detail
