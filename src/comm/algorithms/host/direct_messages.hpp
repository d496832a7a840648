#pragma once

#include <memory>

#include "comm/algorithms/inter_node/message_batch.hpp"

namespace meshard::detail {

/// A long message between nodes that MPI moves from the sender's buffer straight into the
/// receiver's. MPI cannot be made to release those buffers, so both calls must be blocking: the
/// sender offers, and the receiver answers. A rank that has given up answers nothing, so a late
/// peer hands MPI no buffer that would never come back.
///
/// A group has one blocking call at a time, and so at most one such message in each direction.
/// Using it needs the HostBackend's lock.
class DirectMessages {
 public:
  explicit DirectMessages(const GroupChannel& channel);
  DirectMessages(const DirectMessages&) = delete;
  DirectMessages& operator=(const DirectMessages&) = delete;
  ~DirectMessages() = default;

  // The sender waits for `sending` after each of these two.
  void await_answer(int to);
  /// Returns false, and sends nothing, if the receiver has declined.
  bool send_if_accepted(ConstView input, int to);

  /// The receiver then waits for `receiving`.
  void accept(View output, int from);
  void decline(int from) const;

  /// For a blocking call that has failed. It lets the messages finish for a while, since the peer
  /// needs that to get its own buffer back. Returns what expires once MPI has released the call's.
  std::weak_ptr<const void> give_up() noexcept;

  MessageBatch sending;
  MessageBatch receiving;

 private:
  const GroupChannel& channel_;
  std::shared_ptr<std::uint8_t> answer_ = std::make_shared<std::uint8_t>();
  bool awaits_answer_ = false;
};

}  // namespace meshard::detail
