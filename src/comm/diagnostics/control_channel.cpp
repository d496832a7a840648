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

// The send is synchronous, so that its completion shows that the other rank has matched the
// message.
void ControlChannel::send(int rank, Message message) {
  Outgoing& outgoing =
      outgoing_.emplace_back(Outgoing{.rank = rank, .message = std::move(message)});
  endpoint_->send(Endpoint::Plane::control, outgoing.message->data(), outgoing.message->size(),
                  rank, tag_, outgoing.request, /*synchronous=*/true);
}

void ControlChannel::close() noexcept {
  // A receive starts only for a message that has arrived, so none needs cancelling.
  for (Outgoing& each : outgoing_)
    endpoint_->abandon(each.request, /*receives=*/false, each.message);
  for (Incoming& each : incoming_)
    endpoint_->abandon(each.request, /*receives=*/false, each.message);
  outgoing_.clear();
  incoming_.clear();
  endpoint_.reset();
}

std::vector<std::string> ControlChannel::receive() {
  // A failed MPI_Iprobe may itself fetch a message from the network, which only the next one finds.
  for (int misses = 0; misses < 2;) {
    const std::optional arrival = endpoint_->probe(Endpoint::Plane::control, MPI_ANY_SOURCE, tag_);
    if (!arrival) {
      ++misses;
      continue;
    }
    Incoming& incoming = incoming_.emplace_back(
        Incoming{.message = std::make_shared<std::string>(arrival->bytes, '\0')});
    endpoint_->receive(Endpoint::Plane::control, incoming.message->data(), arrival->bytes,
                       arrival->rank, tag_, incoming.request);
  }
  std::vector<std::string> messages;
  for (auto each = incoming_.begin(); each != incoming_.end();) {
    const bool is_whole = test(each->request);
    if (is_whole) messages.push_back(std::move(*each->message));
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
