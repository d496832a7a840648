#pragma once

#include <map>
#include <optional>

#include "comm/diagnostics/control_channel.hpp"
#include "comm/diagnostics/status_report.hpp"

namespace meshard::detail {

/// Finds out where all ranks are, by gossip: a rank that hears of a roll adds its answers and
/// passes it on. Nothing is sent until a rank asks, and no rank relies on any other. One thread at
/// a time.
class HangProbe {
 public:
  explicit HangProbe(const FlightRecorder& recorder) : recorder_(recorder) {}

  void open(const std::shared_ptr<Endpoint>& endpoint, int tag);
  void close() noexcept { channel_.close(); }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const StatusReport& report() const { return report_; }

  /// How long the answers may take, if all ranks that listen are to be heard.
  [[nodiscard]] Seconds window() const;

  /// Whether a roll is going round, so that it pays to look often.
  [[nodiscard]] bool is_active() const;

  /// Puts a question, unless it is on the roll. Call it before each look until the answers are in.
  void ask(const Fact& question);

  /// Takes in the news, and with `speak` answers it and passes it on. Says whether this rank has
  /// now answered a roll for the first time.
  bool look();

 private:
  [[nodiscard]] bool is_stale() const;
  void join(std::uint64_t epoch);
  void take_in(const StatusReport& news);
  void pass_on();

  const FlightRecorder& recorder_;
  ControlChannel channel_;
  int rank_ = 0;
  int size_ = 1;
  StatusReport report_;
  std::optional<Clock::time_point> joined_;
  bool has_answered_ = false;
  std::uint64_t version_ = 0;  ///< Grows with each change of the roll.
  std::uint64_t version_answered_ = 0;
  std::map<int, std::uint64_t> version_sent_;  ///< By partner.
};

}  // namespace meshard::detail
