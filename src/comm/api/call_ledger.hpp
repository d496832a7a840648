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

/// Remembers what went wrong in a context's groups, also in those that have been dropped. Any
/// thread may use it.
///
/// Some faults show in no call: a rank that only sends compares late, and a message may have no
/// receiver. Ranks drop groups at different times, so they cannot meet to check one. Each instead
/// adds its part to two checksums, which cancel out over the context if all is well.
class CallLedger {
 public:
  explicit CallLedger(Watchdog& watchdog) : watchdog_(watchdog) {}

  void add(const std::shared_ptr<GroupConnection>& group);
  /// From the group's destructor. It makes no MPI call.
  void retire(GroupConnection& group) noexcept;

  /// Keeps the first.
  void note_failure(const Error& error);
  /// An error that has left the ranks of any group out of step.
  [[nodiscard]] std::optional<Error> failure() const;

  /// Collective over the context, when no call is pending. A fault becomes the ledger's failure.
  void compare_calls(Bootstrap& everyone);

  /// The groups' shared memory is about to be unmapped.
  void close();

 private:
  /// One rank's part in one group.
  struct Summary {
    std::uint64_t group = 0;  ///< Equal on all members, and on no other group.
    int member = 0;
    int size = 0;
    int rank = 0;
    std::uint64_t collectives = 0;
    std::uint64_t balance = 0;  ///< See Call::balance.
    std::string label;

    static Summary of(const GroupConnection& connection);
    void add_to(std::vector<std::uint64_t>& checksums) const;
  };

  static std::string describe_fault(const std::vector<std::string>& encoded_by_rank,
                                    bool calls_differ);
  void catch_up(GroupConnection& group, bool may_call_mpi, std::optional<Error>& found);

  Watchdog& watchdog_;
  mutable std::mutex mutex_;
  std::map<GroupConnection*, std::weak_ptr<GroupConnection>> live_;
  std::deque<Summary> recently_retired_;  ///< So that an error can usually name the group.
  std::vector<std::uint64_t> retired_checksums_ = {0, 0};
  std::optional<Error> failure_;
  bool is_closed_ = false;
};

}  // namespace meshard::detail
