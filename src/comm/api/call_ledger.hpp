#pragma once

#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/diagnostics/watchdog.hpp"

namespace meshard::detail {

struct GroupConnection;

/// Records the failures of a context's groups, including groups that have been dropped, and checks
/// at the context's end that all ranks made the same calls. Any thread may use it.
///
/// Some mismatches show in no call. A broadcast's root may return before it sees its peers'
/// signatures, and a send may never be received. Ranks drop a group at different times, so they
/// cannot compare their calls then. Instead, each rank adds terms to two checksums: one for its
/// number of host collectives, and one for its messages. If all calls match, both sum to 0 over the
/// context.
class CallLedger {
 public:
  explicit CallLedger(Watchdog& watchdog) : watchdog_(watchdog) {}

  void add(const std::shared_ptr<GroupConnection>& group);
  /// Called by the group's destructor: keeps the group's failure and checksums. It makes no MPI
  /// call.
  void retire(GroupConnection& group) noexcept;

  /// Only the first failure is kept.
  void record_failure(const Error& error);
  /// An error that has left the ranks of any group out of step.
  [[nodiscard]] std::optional<Error> failure() const;

  /// Collective over the context, when no call is pending. A mismatch is not thrown, but stored for
  /// `failure`.
  void compare_calls(Bootstrap& everyone);

  /// Call this before the groups' shared memory is unmapped. `retire` then stops reading it.
  void close();

 private:
  /// The calls that one rank has made on one group.
  struct Summary {
    std::uint64_t group = 0;  ///< An id that is equal on all members, and unique to the group.
    int member = 0;
    int size = 0;
    int rank = 0;
    std::uint64_t collectives = 0;
    std::uint64_t last_call = 0;  ///< See Backend::uncompared_call.
    std::uint64_t balance = 0;    ///< See Call::balance.
    std::string label;

    static Summary of(const GroupConnection& connection);
    void add_to(std::vector<std::uint64_t>& checksums) const;
  };

  void compare_late_headers(GroupConnection& group, bool may_call_mpi, std::optional<Error>& found);

  Watchdog& watchdog_;
  mutable std::mutex mutex_;
  std::map<GroupConnection*, std::weak_ptr<GroupConnection>> live_;
  std::deque<Summary> recently_retired_;  ///< So that an error can usually name the group.
  std::vector<std::uint64_t> retired_checksums_ = {0, 0};
  std::optional<Error> failure_;
  bool is_closed_ = false;
};

}  // namespace meshard::detail
