#include "comm/diagnostics/control_channel.hpp"

#include <algorithm>
#include <set>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {

std::vector<int> gossip_partners(int rank, int size) {
  constexpr int kFew = 32;
  std::set<int> partners;
  for (int distance = 1; distance < size; distance = size <= kFew ? distance + 1 : distance * 2) {
    partners.insert({(rank + distance) % size, (rank + size - distance) % size});
  }
  return {partners.begin(), partners.end()};
}

// Synchronous, so that a finished send means that nothing is left in the communicator.
void ControlChannel::send(int rank, Message message) {
  Outgoing& outgoing =
      outgoing_.emplace_back(Outgoing{.rank = rank, .message = std::move(message)});
  check_mpi(MPI_Issend(outgoing.message->data(), static_cast<int>(outgoing.message->size()),
                       MPI_BYTE, rank, tag_, comm_, &outgoing.request),
            "MPI_Issend");
}

std::vector<std::string> ControlChannel::receive() {
  // A probe may only fetch from the network what the next one finds.
  for (int misses = 0; misses < 2;) {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag_, comm_, &found, &status), "MPI_Iprobe");
    if (found == 0) {
      ++misses;
      continue;
    }
    int bytes = 0;
    MPI_Get_count(&status, MPI_BYTE, &bytes);
    Incoming& incoming = incoming_.emplace_back(Incoming{.message = std::string(bytes, '\0')});
    check_mpi(MPI_Irecv(incoming.message.data(), bytes, MPI_BYTE, status.MPI_SOURCE, tag_, comm_,
                        &incoming.request),
              "MPI_Irecv");
  }
  std::vector<std::string> messages;
  for (auto each = incoming_.begin(); each != incoming_.end();) {
    const bool is_whole = test(each->request);
    if (is_whole) messages.push_back(std::move(each->message));
    each = is_whole ? incoming_.erase(each) : std::next(each);
  }
  outgoing_.remove_if([](Outgoing& each) { return test(each.request); });
  return messages;
}

bool ControlChannel::has_unreceived(std::optional<int> rank) const {
  return std::ranges::any_of(outgoing_,
                             [&](const Outgoing& each) { return !rank || each.rank == *rank; });
}

}  // namespace meshard::detail
