#pragma once

#include <optional>
#include <string>

#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/status_report.hpp"

// Turns the status report of a hang probe into the text of an error.

namespace meshard::detail {

/// "rank 3 (host n2)", or "ranks 0-4095 (hosts n0, n1, n2 and 509 more)".
std::string describe_with_hosts(const RankSet& ranks, const Topology& topology);

/// A wait that has timed out or failed.
struct StalledWait {
  Operation operation;
  /// The ranks that this rank waits for. Empty unless it knows them exactly.
  RankSet awaited{};
  /// This rank's last finished call in the same scope for which Operation::needs_all holds.
  std::optional<Operation> last_with_all{};
  /// " within 600 s", or nothing.
  std::string within{};
};

struct Diagnosis {
  bool is_mismatch = false;
  std::string verdict;  ///< One line.
  std::string table;    ///< Where all ranks are. Each line starts with a line break.
};

Diagnosis diagnose(const StatusReport& report, const StalledWait& stalled, const Topology& topology,
                   int size);

}  // namespace meshard::detail
