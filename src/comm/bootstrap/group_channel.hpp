#pragma once

#include <algorithm>
#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "comm/bootstrap/endpoint.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/bootstrap/tag_ranges.hpp"
#include "meshard/peer.hpp"

namespace meshard::detail {

/// The kinds of messages of a group. Each is an offset into the group's range of tags, so messages
/// of one kind stay in order between two ranks. No kind is 0, because make_communicator passes the
/// tag 0 to MPI_Comm_create_group.
enum class Traffic : std::uint8_t {
  bootstrap = 1,  ///< Bootstrap's collectives.
  making_group,   ///< The same, among ranks that have no tags of their own yet.
  to_receiver,    ///< Bootstrap::exchange, from the half that sends.
  to_sender,      ///< Bootstrap::exchange, from the half that receives.
  probe,          ///< has_fast_network's round trips.
  leader,         ///< The first step of a collective: LeaderExchange or PairExchange.
  to_owner,       ///< Between nodes: to the node that owns a share, or an all-to-all.
  from_owner,     ///< Between nodes: from the node that owns a share.
  message,        ///< MpiPeerChannel.
  answer,         ///< DirectMessages: whether the receiver takes a message directly.
  direct,         ///< DirectMessages: the data.
  flow_control,   ///< FlowControl's markers.
  signature,      ///< Comparisons: the signature of a GPU collective.
  transfer,       ///< Comparisons: the count and dtype that a GPU sends to one peer.
};
static_assert(static_cast<int>(Traffic::transfer) < TagRanges::kTagsPerRange);

/// MPI messages among the members of one group, on a range of tags of the context's communicator. A
/// group has no MPI communicator of its own, because freeing one is collective and MPICH has only
/// about 2,000. Any thread that may call MPI may use the channel, and any thread may destroy it.
class GroupChannel {
 public:
  /// `ranks` has the context rank of each member. Serial number 0 uses the context's own tags.
  GroupChannel(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<TagRanges> tags,
               std::uint64_t serial, std::vector<int> ranks)
      : endpoint_(std::move(endpoint)),
        tags_(std::move(tags)),
        serial_(serial),
        cycle_(static_cast<std::uint32_t>(tags_->cycle(serial))),
        first_tag_(tags_->first_tag(serial)),
        ranks_(std::move(ranks)) {
    if (serial_ != 0) tags_->take(serial_);
  }
  GroupChannel(const GroupChannel&) = delete;
  GroupChannel& operator=(const GroupChannel&) = delete;
  ~GroupChannel() {
    if (serial_ != 0 && !keeps_tags_) tags_->give_back(serial_);
  }

  [[nodiscard]] Endpoint& endpoint() const { return *endpoint_; }
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }

  /// The group's serial number. It is equal on all members, and higher than the serial number of
  /// any older group of any member.
  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  /// Tells this group from earlier groups that had the same range of tags.
  [[nodiscard]] std::uint32_t cycle() const { return cycle_; }

  void send(Traffic kind, const void* data, std::size_t bytes, int member, MPI_Request& request,
            bool synchronous = false) const {
    endpoint_->send(Endpoint::Plane::data, data, bytes, ranks_[member], tag_of(kind), request,
                    synchronous);
  }

  void receive(Traffic kind, void* buffer, std::size_t bytes, int member,
               MPI_Request& request) const {
    endpoint_->receive(Endpoint::Plane::data, buffer, bytes, ranks_[member], tag_of(kind), request);
  }

  /// Sends one byte, and does not wait. `constant` must outlive the message.
  void signal(Traffic kind, const std::uint8_t& constant, int member) const {
    MPI_Request request = MPI_REQUEST_NULL;
    send(kind, &constant, 1, member, request);
    check_mpi(MPI_Request_free(&request), "MPI_Request_free");
  }

  [[nodiscard]] std::optional<Endpoint::Arrival> probe(Traffic kind, int member) const {
    return endpoint_->probe(Endpoint::Plane::data, ranks_[member], tag_of(kind));
  }

  /// A member whose message has arrived, or kNobody.
  [[nodiscard]] int probe_any(Traffic kind) const {
    const std::optional arrival =
        endpoint_->probe(Endpoint::Plane::data, MPI_ANY_SOURCE, tag_of(kind));
    const auto sender = arrival ? std::ranges::find(ranks_, arrival->rank) : ranks_.end();
    return sender != ranks_.end() ? static_cast<int>(sender - ranks_.begin()) : kNobody;
  }

  /// Keeps the tags from ever being reused, so that the unmatched messages of a failed group cannot
  /// reach a later group.
  void retire_tags() { keeps_tags_ = true; }

 private:
  [[nodiscard]] int tag_of(Traffic kind) const { return first_tag_ + static_cast<int>(kind); }

  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<TagRanges> tags_;
  std::uint64_t serial_;
  std::uint32_t cycle_;
  int first_tag_;
  std::vector<int> ranks_;
  std::atomic<bool> keeps_tags_ = false;
};

}  // namespace meshard::detail
