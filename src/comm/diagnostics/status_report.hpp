#pragma once

#include <map>
#include <string>

#include "comm/descriptors/mismatch.hpp"
#include "comm/diagnostics/flight_recorder.hpp"
#include "core/rank_set.hpp"

namespace meshard::detail {

/// Something that is true of some ranks.
struct Fact {
  enum class Kind : std::uint8_t {
    // Where a rank is, in `text`. The earlier the kind, the likelier that rank is a hang's cause.
    failed,
    outside,
    ending,
    waiting,
    // A question about the call `number`, and its answers. `called` comes for earlier calls too.
    asks_for_call,
    arrived,
    behind,
    called,
    // The ranks that wait in the call `number`. `text` holds those that it may wait for.
    awaits,
    // A question for the name whose NameKey is `number`, and its answer.
    asks_for_name,
    name,
  };

  Kind kind = Kind::outside;
  CallKind call_kind = CallKind::host;
  std::uint64_t scope = 0;
  std::uint64_t number = 0;
  std::uint64_t print = 0;  ///< Equal for calls that match.
  std::string text{};

  static Fact about(const Operation& operation, Kind kind) {
    return {.kind = kind,
            .call_kind = operation.call_kind,
            .scope = operation.scope->id,
            .number = operation.number};
  }

  [[nodiscard]] bool is_position() const { return kind <= Kind::waiting; }
  [[nodiscard]] bool is_question() const {
    return kind == Kind::asks_for_call || kind == Kind::asks_for_name;
  }

  /// Of an `awaits`.
  [[nodiscard]] RankSet awaited() const;

  auto operator<=>(const Fact& other) const = default;
};

/// The set-up step in which a rank waits for the others to end.
inline constexpr std::string_view kEndingTheContext = "ending the context";

/// The one in which it waits for them to compare a call of the GPU.
inline constexpr std::string_view kCheckingALaunch = "checking a call of the GPU";

/// In a larger job, ranks do not say whom they wait for: a roll would grow with its groups.
inline constexpr int kMostRanksInAChain = 1024;

/// What the ranks have said in one roll call. Merging in any order and any number of times gives
/// the same result, so it can spread by gossip; and it grows with the different things that ranks
/// say, not with their number.
class StatusReport {
 public:
  explicit StatusReport(std::uint64_t epoch = 0) : epoch_(epoch) {}

  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }
  [[nodiscard]] const std::map<Fact, RankSet>& facts() const { return facts_; }

  // Each says whether the roll has grown.
  bool add(const Fact& fact, const RankSet& ranks);
  bool merge(const StatusReport& other);
  /// Adds what a rank of `size` has not said yet, if anything was asked.
  bool answer(int rank, int size, const FlightRecorder& recorder);

  [[nodiscard]] RankSet ranks_of(const Fact& fact) const;

  /// Those that have said where they are.
  [[nodiscard]] RankSet heard() const;

  [[nodiscard]] std::string encode() const;
  static StatusReport decode(std::string_view bytes);

 private:
  std::uint64_t epoch_;
  std::map<Fact, RankSet> facts_;
};

/// The running operation that is oldest, or else the oldest that is queued.
const Entry* oldest_pending(std::span<const Entry> entries);

/// The source file or the subject that has this key, or nothing.
std::string_view name_among(std::span<const Entry> entries, NameKey key);

}  // namespace meshard::detail
