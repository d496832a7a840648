#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "comm/diagnostics/operation.hpp"
#include "core/spin_lock.hpp"

namespace meshard::detail {

/// Keeps a rank's last operations, and all that are pending. It also feeds the counters and the
/// trace. Any thread may use it: each writes to a ring of its own, and a snapshot merges the rings.
class FlightRecorder {
 public:
  static constexpr std::size_t kKept = 256;

  struct Snapshot {
    std::vector<Entry> entries;  ///< Oldest first.
    std::uint64_t total = 0;     ///< All operations so far, also those that are no longer kept.
  };

  explicit FlightRecorder(Trace& trace) : trace_(trace) {}

  /// `id` is the same on all ranks of the scope.
  std::shared_ptr<Scope> make_scope(std::uint64_t id, std::string label, std::vector<int> ranks,
                                    Seconds timeout);

  /// For an id that will be used again. Until then, this rank counts as not having arrived in it.
  void end_scope(const Scope& scope);

  /// Makes room for this many more pending operations of the calling thread, so that adding them
  /// allocates nothing.
  void reserve(std::size_t pending);

  Record& add(Scope& scope, const TrackedCall& call, Stage stage = Stage::queued);

  /// Adds a set-up step that is already running. Without a `peer`, all ranks of the scope take the
  /// step, and it gets the scope's next set-up number.
  Record& add_setup(Scope& scope, std::string_view what, int peer = kNobody);

  static void start(Record& record) {
    if (record.track != 0) record.began = Clock::now();
    record.set_stage(Stage::running);
  }

  /// The trace shows the operation from `record.began` until `ended`, or else until now.
  void finish(Record& record, Clock::duration waited,
              std::optional<Clock::time_point> ended = {}) noexcept;
  /// Marks the operation as failed.
  void give_up(Record& record) noexcept;

  [[nodiscard]] Snapshot snapshot() const;

  /// The numbers of this rank's last calls in the scope with this id. All are zero if this rank has
  /// not made the scope, or if neither a group nor a record still holds it.
  [[nodiscard]] Issued issued(std::uint64_t scope) const;

 private:
  /// Beyond this many threads at once, some share a ring.
  static constexpr std::size_t kMostRings = 256;

  struct Ring {
    Ring();

    Record& next();
    Record* replace_pending(Record* pending);
    void add_spares(std::size_t count);

    SpinLock lock;  ///< Only a snapshot competes with the ring's thread for it.
    std::uint64_t total = 0;
    std::uint64_t sequence = 0;  ///< Of its latest record.
    std::array<Record*, kKept> latest{};
    std::vector<Record*> overdue;  ///< Records that were still pending when `latest` wrapped.
    std::vector<Record*> spare;
    std::deque<Record> records;
  };

  Ring& own_ring();
  std::uint64_t next_sequence(Ring& ring);
  Trace::Name track_of(const TrackedCall& call);
  [[gnu::noinline]] void trace(const Record& record, Clock::time_point ended) noexcept;

  Trace& trace_;
  std::atomic<std::uint64_t> sequence_ = 0;  ///< Orders the records of different rings.
  std::array<std::atomic<Ring*>, kMostRings> ring_of_thread_{};

  mutable std::mutex mutex_;  ///< Guards the members below. Only a thread's first call takes it.
  mutable std::deque<Ring> rings_;
  std::map<std::uint64_t, std::weak_ptr<Scope>> scopes_;
  std::size_t scopes_after_pruning_ = 0;
};

}  // namespace meshard::detail
