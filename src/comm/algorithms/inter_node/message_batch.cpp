#include "comm/algorithms/inter_node/message_batch.hpp"

#include <set>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {

MessageBatch::MessageBatch(const GroupChannel& channel, std::size_t most) : channel_(channel) {
  requests_.reserve(most);
  messages_.reserve(most);
}

void MessageBatch::send(ConstView data, int member, Traffic kind, bool waits_for_receiver) {
  if (data.count() == 0) return;
  messages_.push_back({.buffer = data, .member = member, .is_receive = false});
  channel_.send(kind, data.data(), data.bytes(), member, requests_.emplace_back(MPI_REQUEST_NULL),
                waits_for_receiver);
}

void MessageBatch::receive(View room, int member, Traffic kind) {
  if (room.count() == 0) return;
  messages_.push_back({.buffer = room, .member = member, .is_receive = true});
  channel_.receive(kind, room.data(), room.bytes(), member,
                   requests_.emplace_back(MPI_REQUEST_NULL));
}

bool MessageBatch::has_advanced() {
  const std::size_t before = completed_;
  while (completed_ + 1 < requests_.size() && test(requests_[completed_])) ++completed_;
  return completed_ > before;
}

bool MessageBatch::is_met() {
  if (requests_.empty()) return true;
  int done = 0;
  check_mpi(
      MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE),
      "MPI_Testall");
  if (done == 0) return false;
  requests_.clear();
  messages_.clear();
  completed_ = 0;
  return true;
}

std::vector<int> MessageBatch::missing_ranks() {
  std::set<int> ranks;
  for (std::size_t index = 0; index < requests_.size(); ++index) {
    if (!test(requests_[index])) ranks.insert(channel_.ranks()[messages_[index].member]);
  }
  return {ranks.begin(), ranks.end()};
}

void MessageBatch::abandon(const BufferKeeper& keeper) {
  for (std::size_t index = 0; index < requests_.size(); ++index) {
    channel_.endpoint().abandon(requests_[index], /*receives=*/messages_[index].is_receive,
                                keeper(messages_[index].buffer));
  }
  requests_.clear();
  messages_.clear();
  completed_ = 0;
}

}  // namespace meshard::detail
