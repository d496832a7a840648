#pragma once

#include <mpi.h>

#include <list>
#include <optional>
#include <string>

#include "comm/bootstrap/group_channel.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/descriptors/mismatch.hpp"
#include "comm/diagnostics/comparison_tree.hpp"
#include "comm/diagnostics/tracked_call.hpp"

namespace meshard::detail {

/// The group whose call is compared. Groups of the same ranks share NCCL's communicators, so they
/// also share `channel` and `tree`. Ranks that call two such groups in different orders then get a
/// mismatch, because `serial` differs.
struct ComparedGroup {
  const Members& members;
  std::uint64_t serial;
  const GroupChannel& channel;
  const ComparisonTree& tree;
};

/// Checks that the ranks of a context make matching GPU calls, which NCCL does not check. The
/// signatures travel over MPI while the GPU works, and no method waits for another rank.
///
/// Comparisons finish in the order in which they started, which is safe because all ranks make
/// their GPU calls in one order. One thread at a time may use this class, and that thread must be
/// allowed to call MPI.
class Comparisons {
 public:
  /// Comparisons are numbered from 0.
  using Ticket = std::uint64_t;

  struct Mismatch {
    std::string call;  ///< This rank's call, as the start of an error.
    CallMismatch disagreement;
  };

  /// Makes room for this many unfinished comparisons, so that starting them allocates nothing.
  explicit Comparisons(std::size_t capacity);

  /// `slices` is a hash of where the call's views lie in symmetric buffers. `group` and `call` must
  /// stay alive until the comparison has passed.
  Ticket start(const ComparedGroup& group, const TrackedCall& call, std::uint64_t slices);

  /// Handles the messages that have arrived. Throws `mismatch` if the ranks disagree.
  void advance();

  /// Whether MPI has sent the messages that the latest comparison has posted so far.
  bool latest_is_sent();

  /// Drops the unfinished comparisons.
  void cancel() noexcept;

  // These do not call MPI.

  [[nodiscard]] bool has_passed(Ticket ticket) const { return ticket < passed_; }
  [[nodiscard]] bool all_have_passed() const { return passed_ == started_; }

  /// Whether other ranks wait for this one to call `advance`.
  [[nodiscard]] bool has_to_forward() const { return to_forward_ > 0; }

  /// The two sides, once `advance` has thrown for signatures that differ.
  [[nodiscard]] const std::optional<Mismatch>& mismatch() const { return mismatch_; }

 private:
  /// The calls of some members, reduced to the two with the lowest and the highest hash.
  struct Summary {
    struct Extreme {
      std::uint64_t hash = 0;
      CallMismatch::Side side;
    };

    void merge(const Summary& other);

    Extreme lowest;
    Extreme highest;
    std::uint64_t balance = 0;  ///< The sum of the members' Call::balance.
  };

  struct Message {
    Summary summary;
    /// For a transfer that this rank receives: the count and dtype that it expects. This is a copy,
    /// because the group's next call overwrites the counts.
    Signature expected;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  /// A list, because a message must not move while MPI has its address.
  using Messages = std::list<Message>;

  struct Comparison {
    const ComparedGroup* group = nullptr;
    const TrackedCall* call = nullptr;
    Summary summary;
    Messages from_children;
    Messages from_sources;
    Messages from_senders;  ///< One for each transfer that the call receives from a single peer.
    Messages sent;
  };

  static bool have_finished(Messages& messages);
  Message& add_message(Messages& messages);
  void send(Comparison& comparison, const Summary& summary, int peer, Traffic kind);
  Message& receive(const Comparison& comparison, Messages& messages, int peer, Traffic kind);
  void start_transfers(Comparison& comparison);
  bool check_transfers(Comparison& comparison);
  void send_up(Comparison& comparison);
  void decide(Comparison& comparison);
  [[noreturn]] void report(const Comparison& comparison, const CallMismatch::Side& first,
                           const CallMismatch::Side& second);

  // A comparison moves through these lists in turn.
  std::list<Comparison> spare_;
  std::list<Comparison> awaiting_children_;
  std::list<Comparison> awaiting_sources_;
  std::list<Comparison> awaiting_transfers_;
  Messages spare_messages_;
  Comparison* latest_ = nullptr;
  Ticket started_ = 0;
  Ticket passed_ = 0;
  int to_forward_ = 0;
  std::optional<Mismatch> mismatch_;
};

}  // namespace meshard::detail
