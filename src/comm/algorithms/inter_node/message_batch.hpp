#pragma once

#include <mpi.h>

#include <functional>
#include <vector>

#include "comm/algorithms/coroutine.hpp"
#include "comm/bootstrap/group_channel.hpp"
#include "meshard/view.hpp"

namespace meshard::detail {

/// Returns what must stay alive until MPI has finished with a buffer.
using BufferKeeper = std::function<std::shared_ptr<const void>(ConstView buffer)>;

/// MPI sends and receives, to and from members on other nodes, that a coroutine waits for together.
/// One thread at a time may use it.
class MessageBatch final : public WaitCondition {
 public:
  /// Up to `most` messages at a time need no allocation.
  MessageBatch(const GroupChannel& channel, std::size_t most);

  // Both skip an empty message. `waits_for_receiver` selects MPI_Issend.
  void send(ConstView data, int member, Traffic kind, bool waits_for_receiver = false);
  void receive(View room, int member, Traffic kind);

  [[nodiscard]] Awaiter finished() { return Awaiter(*this); }

  /// Whether more of the messages have completed, in their order, since this was last called.
  bool has_advanced();

  bool is_met() override;
  std::vector<int> missing_ranks() override;

  /// For a call that was given up: hands the pending requests to the endpoint. It makes no MPI
  /// call.
  void abandon(const BufferKeeper& keeper);

 private:
  struct Message {
    ConstView buffer;
    int member;
    bool is_receive;
  };

  const GroupChannel& channel_;
  std::vector<MPI_Request> requests_;
  std::vector<Message> messages_;  ///< By request.
  std::size_t completed_ = 0;
};

}  // namespace meshard::detail
