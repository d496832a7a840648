#pragma once

#include <vector>

#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"
#include "comm/algorithms/slice_leaders.hpp"
#include "comm/descriptors/tree_walk.hpp"

namespace meshard::detail {

/// How every collective across nodes begins: the first member of each node collects its neighbours'
/// signatures, walks the tree of nodes with them, and passes the verdict on. The messages are the
/// same for any call, so ranks that disagree still meet, and all hear of it. The data of a short
/// call rides along, and that is the whole call.
class LeaderExchange {
 public:
  /// `capacity` is the least that a broadcast on any node's wire holds.
  LeaderExchange(Rounds& rounds, const Members& members, const SliceLeaders& slice_leaders,
                 const GroupChannel& channel, std::size_t capacity);
  LeaderExchange(const LeaderExchange&) = delete;
  LeaderExchange& operator=(const LeaderExchange&) = delete;
  ~LeaderExchange();

  /// The most data that can travel with the signatures.
  [[nodiscard]] std::size_t most_data_bytes() const { return limit_; }

  /// Throws on all members if any two disagree.
  Coroutine run(const Call& call, bool with_data);

 private:
  struct Header;

  void post_own(const Call& call, ConstView data);
  void join_neighbours(const Call& call, ConstView data);
  Coroutine walk(const Call& call);
  void join(const Call& call, std::vector<std::byte>& left, const std::vector<std::byte>& right);
  void deliver(const Call& call, const std::byte* data) const;

  Rounds& rounds_;
  const Members& members_;
  const SliceLeaders& slice_leaders_;
  std::vector<TreeStep> steps_;
  MessageBatch messages_;
  std::size_t limit_;  ///< The most bytes of data.
  /// Each a heading and then data.
  std::vector<std::byte> held_;
  std::vector<std::byte> arrived_;
  std::vector<const void*> terms_;
};

}  // namespace meshard::detail
