#pragma once

#include <array>
#include <deque>
#include <optional>
#include <thread>

#include "comm/diagnostics/operation.hpp"

namespace meshard::detail {

/// The flight recorder: a rank's last operations, and all that are pending. It also feeds the
/// counters and the trace. Any thread may use it.
class FlightRecorder {
 public:
  static constexpr std::size_t kKept = 256;

  struct Snapshot {
    std::vector<Entry> entries;  ///< Oldest first.
    std::uint64_t total = 0;     ///< With those that are forgotten.
  };

  explicit FlightRecorder(Trace& trace);

  /// `key` is the same on all ranks. The scope lives as long as the recorder.
  Scope& make_scope(std::string_view key, std::string label, std::vector<int> ranks);

  /// Makes room for this many more pending operations, so that adding them allocates nothing.
  void reserve(std::size_t pending);

  Record& add(Scope& scope, const TrackedCall& call, Stage stage = Stage::queued);

  /// A step of set-up, which is running. All ranks of the scope count it, unless it has a peer.
  Record& add_setup(Scope& scope, std::string_view what, int peer = kNobody);

  static void start(Record& record) {
    if (record.track != 0) record.began = Clock::now();
    record.set_stage(Stage::running);
  }

  /// The trace has it from `began` until `ended`, or else until now.
  void finish(Record& record, Clock::duration waited,
              std::optional<Clock::time_point> ended = {}) noexcept;
  void give_up(Record& record) noexcept;

  [[nodiscard]] Snapshot snapshot() const;

  /// All zero for a scope that this rank has not made.
  [[nodiscard]] Issued issued(std::uint64_t scope) const;

 private:
  /// Cheaper than a mutex by the atomic exchange of its unlock. Acquire and release order all that
  /// it guards.
  class SpinLock {
   public:
    void lock() {
      while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
    }
    void unlock() { held_.store(false, std::memory_order_release); }

   private:
    std::atomic<bool> held_ = false;
  };

  Record& next();
  Record* replace_pending(Record* pending);
  void add_spares(std::size_t count);
  Trace::Name track_of(const TrackedCall& call);
  void trace(const Record& record, Clock::time_point ended) noexcept;

  Trace& trace_;
  mutable SpinLock lock_;
  std::uint64_t total_ = 0;
  std::array<Record*, kKept> ring_{};
  std::vector<Record*> overdue_;  ///< Those that were pending when the ring came round.
  std::vector<Record*> spare_;
  std::deque<Record> records_;
  std::deque<Scope> scopes_;
};

}  // namespace meshard::detail
