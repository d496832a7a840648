#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <string>
#include <vector>

#include "comm/descriptors/call.hpp"
#include "comm/diagnostics/counters.hpp"
#include "comm/diagnostics/tracked_call.hpp"
#include "core/trace.hpp"

namespace meshard::detail {

/// A group numbers three kinds of calls apart. The first two are the values of Device.
enum class CallKind : std::uint8_t { host, cuda, setup };

/// By lane: the number of a rank's last call.
using Issued = std::array<std::uint64_t, 3>;

/// A group, or the whole context, as diagnostics know it. Its records keep it alive.
struct Scope : std::enable_shared_from_this<Scope> {
  /// The same on all ranks, also for the other groups along an axis, whose reports then fold.
  std::uint64_t id = 0;
  std::string label;
  std::vector<int> ranks;  ///< By member: its context rank.
  Trace::Name trace_name = 0;
  /// By kind: the number of this rank's last call. Relaxed, since it publishes no other data.
  std::array<std::atomic<std::uint64_t>, 3> issued{};
  std::atomic<Seconds> timeout;  ///< How long this rank waits for the others.
  GroupCounters counters;
};

/// A copy, cut to fit, because a name's owner may end first.
template <std::size_t Bytes>
class ShortText {
 public:
  void assign(std::string_view text) {
    size_ = text.empty() ? 0 : static_cast<std::uint8_t>(text.copy(letters_.data(), Bytes - 1));
  }
  [[nodiscard]] std::string_view view() const { return {letters_.data(), size_}; }

 private:
  std::uint8_t size_ = 0;
  std::array<char, Bytes - 1> letters_{};
};

/// What is kept of a call. Ranks are the context's.
struct Operation {
  std::shared_ptr<Scope> scope{};
  std::uint64_t number = 0;  ///< 0 unless all ranks of the scope count it.
  std::uint64_t bytes = 0;
  Caller caller{};
  Signature signature{};
  int to = kNobody;
  int from = kNobody;
  CallKind call_kind = CallKind::host;
  SumOrder order = SumOrder::automatic;
  bool was_refused = false;  ///< Then its signature has only the kind of call.
  ShortText<37> stream{};
  ShortText<80> subject{};  ///< Of a set-up call: what it is, as in "making a mesh".

  [[nodiscard]] bool is_pairwise() const { return to != kNobody || from != kNobody; }

  /// Whether no rank can finish it before all have begun it.
  [[nodiscard]] bool needs_all() const;
};

enum class Stage : std::uint8_t { queued, running, done, failed, refused };

/// An operation in the recorder. Whoever runs it must not touch it once it is done or has failed.
struct Record {
  /// The release of a last stage ends the runner's use, and the recorder's acquire allows reuse.
  std::atomic<Stage> stage = Stage::done;
  Trace::Name track = 0;  ///< 0 while there is no trace.
  Operation operation;
  Clock::time_point began;
  std::uint64_t sequence = 0;  ///< Its place among the operations of all threads.

  /// Between the pending stages. Relaxed: the operation was published by the recorder's lock.
  void set_stage(Stage pending) { stage.store(pending, std::memory_order_relaxed); }

  /// For whoever runs it, and so wrote the stage.
  [[nodiscard]] bool is_queued() const {
    return stage.load(std::memory_order_relaxed) == Stage::queued;
  }

  [[nodiscard]] bool is_pending() const {
    return stage.load(std::memory_order_acquire) < Stage::done;
  }
};

/// A record as it stood at one moment.
struct Entry {
  Operation operation;
  Stage stage = Stage::done;
};

/// "all_reduce (sum) of 8 f32 (main.cpp:12)".
std::string describe_call(const Operation& operation);

/// `call 5 on group "dp" (3 ranks), all_reduce (sum) of 8 f32 (main.cpp:12)`.
std::string describe(const Operation& operation, bool with_peers = true);

/// A line for each, with its stage, size and stream.
std::string list_entries(std::span<const Entry> entries);

}  // namespace meshard::detail
