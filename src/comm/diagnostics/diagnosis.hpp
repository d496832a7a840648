#pragma once

#include <optional>
#include <string>

#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/status_report.hpp"

// From the answers of a roll call to the words of an error.

namespace meshard::detail {

/// "rank 3 (host n2)", or "ranks 0-4095 (hosts n0, n1, n2 and 509 more)".
std::string describe_with_hosts(const RankSet& ranks, const Topology& topology);

/// A wait that has come to nothing.
struct StalledWait {
  Operation operation;
  /// If this rank knows exactly whom it waits for.
  RankSet awaited{};
  /// Its last finished call of that scope that needed all ranks.
  std::optional<Operation> last_with_all{};
  /// " within 600 s", or nothing.
  std::string within{};
};

struct Diagnosis {
  bool is_mismatch = false;
  std::string verdict;  ///< One line.
  std::string table;    ///< Lines, each after a line break: where all ranks are.
};

Diagnosis diagnose(const StatusReport& report, const StalledWait& stalled, const Topology& topology,
                   int size);

}  // namespace meshard::detail
