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

/// A group numbers its host calls, GPU calls and set-up steps separately. The first two values
/// equal those of Device.
enum class CallKind : std::uint8_t { host, cuda, setup };

/// By CallKind: the number of a rank's last call.
using Issued = std::array<std::uint64_t, 3>;

/// What diagnostics know about a group, or about the whole context. The flight recorder's records
/// keep it alive after the group has ended. Any thread may read it.
struct Scope : std::enable_shared_from_this<Scope> {
  /// Equal on all ranks of the scope. The groups along one axis of a mesh also share an id, so that
  /// a hang report can merge their lines.
  std::uint64_t id = 0;
  std::string label;
  std::vector<int> ranks;  ///< By member: its context rank.
  Trace::Name trace_name = 0;
  /// By CallKind: the number of this rank's last call. Relaxed, since it publishes no other data.
  std::array<std::atomic<std::uint64_t>, 3> issued{};
  std::atomic<Seconds> timeout;  ///< How long this rank waits for the others.
  GroupCounters counters;
};

/// A copy of a text, truncated to Bytes - 1 characters. A record needs a copy because it may
/// outlive the text's owner.
template <std::size_t Bytes>
class ShortText {
 public:
  void assign(std::string_view text) {
    size_ = text.empty() ? 0 : static_cast<std::uint8_t>(text.copy(chars_.data(), Bytes - 1));
  }
  [[nodiscard]] std::string_view view() const { return {chars_.data(), size_}; }

 private:
  std::uint8_t size_ = 0;
  std::array<char, Bytes - 1> chars_{};
};

/// What the flight recorder keeps of a call. `to` and `from` are context ranks.
struct Operation {
  std::shared_ptr<Scope> scope{};
  std::uint64_t number = 0;  ///< 0 for a call that not all ranks of the scope make.
  std::uint64_t bytes = 0;
  Caller caller{};
  Signature signature{};
  int to = kNobody;
  int from = kNobody;
  CallKind call_kind = CallKind::host;
  SumOrder order = SumOrder::automatic;
  bool was_refused = false;  ///< If so, only the signature's `collective` is valid.
  ShortText<37> stream{};
  ShortText<80> subject{};  ///< For a set-up step: its name, as in "making a mesh".

  [[nodiscard]] bool is_pairwise() const { return to != kNobody || from != kNobody; }

  /// Whether it waits for other ranks than `to` and `from`, but not for all: for any sender, or for
  /// its neighbors.
  [[nodiscard]] bool has_unlisted_peers() const {
    return detail::is_pairwise(signature.collective) && !is_pairwise();
  }

  /// Whether no rank can finish it before all have begun it.
  [[nodiscard]] bool needs_all() const;
};

enum class Stage : std::uint8_t { queued, running, done, failed, refused };

/// An operation in the flight recorder. The thread that runs the operation must not touch the
/// record after marking it done or failed, because the recorder may then reuse it.
struct Record {
  /// A final stage is stored with release. The recorder loads it with acquire before it reuses the
  /// record.
  std::atomic<Stage> stage = Stage::done;
  Trace::Name track = 0;  ///< 0 while tracing is off.
  Operation operation;
  Clock::time_point began;
  std::uint64_t sequence = 0;  ///< Its place among the operations of all threads.

  /// Switches between `queued` and `running`. Relaxed, because the recorder's lock has published
  /// the operation.
  void set_stage(Stage pending) { stage.store(pending, std::memory_order_relaxed); }

  /// Only for the thread that runs the operation, which stored the stage itself.
  [[nodiscard]] bool is_queued() const {
    return stage.load(std::memory_order_relaxed) == Stage::queued;
  }

  [[nodiscard]] bool is_pending() const {
    return stage.load(std::memory_order_acquire) < Stage::done;
  }
};

/// A copy of a record at one moment.
struct Entry {
  Operation operation;
  Stage stage = Stage::done;
};

/// "all_reduce (sum) of 8 f32 (main.cpp:12)".
std::string describe_call(const Operation& operation);

/// `call 5 on group "dp" (3 ranks), all_reduce (sum) of 8 f32 (main.cpp:12)`.
std::string describe(const Operation& operation, bool with_peers = true);

/// One line for each entry, with its stage, size and stream.
std::string list_entries(std::span<const Entry> entries);

}  // namespace meshard::detail
