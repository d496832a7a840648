#include "comm/algorithms/inter_node/message_batch.hpp"

#include <set>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {

MessageBatch::MessageBatch(MPI_Comm comm, const Members& members, std::size_t most)
    : comm_(comm), members_(members) {
  requests_.reserve(most);
  peers_.reserve(most);
}

void MessageBatch::send(ConstView data, int member, Tag tag, bool waits_for_receiver) {
  if (data.count() == 0) return;
  peers_.push_back({.member = member, .sends = false});
  const auto start = waits_for_receiver ? MPI_Issend : MPI_Isend;
  check_mpi(start(data.data(), static_cast<int>(data.bytes()), MPI_BYTE, member, tag, comm_,
                  &requests_.emplace_back(MPI_REQUEST_NULL)),
            "MPI_Isend");
}

void MessageBatch::receive(View room, int member, Tag tag) {
  if (room.count() == 0) return;
  peers_.push_back({.member = member, .sends = true});
  check_mpi(MPI_Irecv(room.data(), static_cast<int>(room.bytes()), MPI_BYTE, member, tag, comm_,
                      &requests_.emplace_back(MPI_REQUEST_NULL)),
            "MPI_Irecv");
}

bool MessageBatch::is_met() {
  if (requests_.empty()) return true;
  int done = 0;
  check_mpi(
      MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &done, MPI_STATUSES_IGNORE),
      "MPI_Testall");
  if (done == 0) return false;
  requests_.clear();
  peers_.clear();
  return true;
}

std::vector<int> MessageBatch::missing_ranks() {
  std::set<int> ranks;
  for (std::size_t index = 0; index < requests_.size(); ++index) {
    if (!test(requests_[index])) ranks.insert(members_.ranks[peers_[index].member]);
  }
  return {ranks.begin(), ranks.end()};
}

void MessageBatch::close() noexcept {
  for (std::size_t index = 0; index < requests_.size(); ++index) {
    let_go(requests_[index], /*receives=*/peers_[index].sends);
  }
}

}  // namespace meshard::detail
