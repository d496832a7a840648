#pragma once

#include <map>
#include <optional>

#include "comm/diagnostics/control_channel.hpp"
#include "comm/diagnostics/status_report.hpp"

namespace meshard::detail {

/// Finds out what all ranks are doing, by gossip: a rank that receives a StatusReport adds its own
/// answers and forwards the report. Nothing is sent until some rank asks a question, and a rank
/// that does not respond holds up no other. Each probe has an epoch number, and a newer epoch
/// replaces an older one. One thread at a time may use it.
class HangProbe {
 public:
  explicit HangProbe(const FlightRecorder& recorder) : recorder_(recorder) {}

  void open(const std::shared_ptr<Endpoint>& endpoint, int tag);
  void close() noexcept { channel_.close(); }

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] const StatusReport& report() const { return report_; }

  /// How long to wait for the answers of all ranks that respond.
  [[nodiscard]] Seconds window() const;

  /// Whether a probe has started recently, so that it pays to poll often.
  [[nodiscard]] bool is_active() const;

  /// Adds a question to the report, unless it is there already. Call this before each `poll` until
  /// the answers are in, because a new epoch starts with an empty report.
  void ask(const Fact& question);

  /// Merges the reports that have arrived, answers their questions and forwards the result. Returns
  /// whether this rank has just given its first answer in this epoch.
  bool poll();

 private:
  [[nodiscard]] bool is_stale() const;
  void join(std::uint64_t epoch);
  void merge_report(const StatusReport& received);
  void send_to_partners();

  const FlightRecorder& recorder_;
  ControlChannel channel_;
  int rank_ = 0;
  int size_ = 1;
  StatusReport report_;
  std::optional<Clock::time_point> joined_;
  bool has_answered_ = false;
  std::uint64_t version_ = 0;  ///< Grows with each change of `report_`.
  std::uint64_t version_answered_ = 0;
  std::map<int, std::uint64_t> version_sent_;  ///< By partner.
};

}  // namespace meshard::detail
