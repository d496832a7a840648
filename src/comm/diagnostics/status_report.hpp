#pragma once

#include <map>
#include <string>

#include "comm/descriptors/mismatch.hpp"
#include "comm/diagnostics/flight_recorder.hpp"
#include "core/rank_set.hpp"

namespace meshard::detail {

/// One statement or question in a StatusReport, which maps it to the set of ranks that made it.
struct Fact {
  enum class Kind : std::uint8_t {
    // A rank's position, described in `text`. The earlier the kind in this list, the likelier it is
    // that the rank has caused the hang.
    failed,
    outside,
    ending,
    waiting,
    // The question whether a rank has begun the call `number`, and the answers `arrived` and
    // `behind`. `called` describes what a rank called under that number, or under one of the few
    // before it.
    asks_for_call,
    arrived,
    behind,
    called,
    // The rank waits in the call `number`. `text` encodes the ranks that it may be waiting for.
    awaits,
    // A question for the name whose NameKey is `number`, and its answer.
    asks_for_name,
    name,
  };

  Kind kind = Kind::outside;
  CallKind call_kind = CallKind::host;
  std::uint64_t scope = 0;
  std::uint64_t number = 0;
  std::uint64_t call_hash = 0;  ///< Equal for calls that match.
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

  /// Decodes the `text` of an `awaits` fact.
  [[nodiscard]] RankSet awaited() const;

  auto operator<=>(const Fact& other) const = default;
};

/// The name of the set-up step in which a rank waits for the others to end the context.
inline constexpr std::string_view kEndingTheContext = "ending the context";

/// The name of the set-up step in which a rank waits for the others to compare a GPU call.
inline constexpr std::string_view kCheckingALaunch = "checking a call of the GPU";

/// In a context with more ranks, they do not report whom they wait for, because the report would
/// grow with the number of groups.
inline constexpr int kMostRanksInAChain = 1024;

/// The questions and answers of one hang probe. Merging reports in any order and any number of
/// times gives the same result, so they can spread by gossip. A report grows with the number of
/// distinct facts, not with the number of ranks. One thread at a time may use it.
class StatusReport {
 public:
  explicit StatusReport(std::uint64_t epoch = 0) : epoch_(epoch) {}

  [[nodiscard]] std::uint64_t epoch() const { return epoch_; }
  [[nodiscard]] const std::map<Fact, RankSet>& facts() const { return facts_; }

  // These three return whether the report has grown.
  bool add(const Fact& fact, const RankSet& ranks);
  bool merge(const StatusReport& other);
  /// Adds the position of `rank` and its answers, if the report holds any question. `size` is the
  /// context's.
  bool answer(int rank, int size, const FlightRecorder& recorder);

  [[nodiscard]] RankSet ranks_of(const Fact& fact) const;

  /// The ranks that have reported their position.
  [[nodiscard]] RankSet heard() const;

  [[nodiscard]] std::string encode() const;
  static StatusReport decode(std::string_view bytes);

 private:
  std::uint64_t epoch_;
  std::map<Fact, RankSet> facts_;
};

/// The oldest running operation, or else the oldest queued one, or null.
const Entry* oldest_pending(std::span<const Entry> entries);

/// The name of the source file or the subject that has this key, or an empty string.
std::string_view name_among(std::span<const Entry> entries, NameKey key);

}  // namespace meshard::detail
