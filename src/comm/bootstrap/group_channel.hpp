#pragma once

#include <atomic>
#include <memory>
#include <utility>
#include <vector>

#include "comm/bootstrap/endpoint.hpp"
#include "comm/bootstrap/tag_ranges.hpp"

namespace meshard::detail {

/// The kinds of messages of a group. Those of one kind stay in order between two ranks.
/// None is 0, because MPI_Comm_create_group takes that tag.
enum class Traffic : std::uint8_t {
  bootstrap = 1,
  making_group,  ///< Among ranks that have no tags of their own yet.
  to_receiver,
  to_sender,
  round,
  leader,
  inward,
  outward,
  message,
  flow_control,
  signature,
  transfer,
};
static_assert(static_cast<int>(Traffic::transfer) < TagRanges::kTagsPerRange);

/// MPI messages among the members of one group. It stands in for an MPI communicator, which would
/// be collective to free, and of which MPICH has only about 2,000.
class GroupChannel {
 public:
  /// `ranks` has the context rank of each member. Serial number 0 uses the context's own tags.
  GroupChannel(std::shared_ptr<Endpoint> endpoint, std::shared_ptr<TagRanges> tags,
               std::uint64_t serial, std::vector<int> ranks)
      : endpoint_(std::move(endpoint)),
        tags_(std::move(tags)),
        serial_(serial),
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

  /// Equal on all members, and on each of them higher than that of any older group.
  [[nodiscard]] std::uint64_t serial() const { return serial_; }
  /// Differs from that of an earlier group that had the same tags.
  [[nodiscard]] std::uint64_t cycle() const { return tags_->cycle(serial_); }

  void send(Traffic kind, const void* data, std::size_t bytes, int member, MPI_Request& request,
            bool synchronous = false) const {
    endpoint_->send(Endpoint::Plane::data, data, bytes, ranks_[member], tag_of(kind), request,
                    synchronous);
  }

  void receive(Traffic kind, void* room, std::size_t bytes, int member,
               MPI_Request& request) const {
    endpoint_->receive(Endpoint::Plane::data, room, bytes, ranks_[member], tag_of(kind), request);
  }

  [[nodiscard]] std::optional<Endpoint::Arrival> probe(Traffic kind, int member) const {
    return endpoint_->probe(Endpoint::Plane::data, ranks_[member], tag_of(kind));
  }

  /// For a failed group, whose stray messages must not reach a later one.
  void keep_tags_for_good() { keeps_tags_ = true; }

 private:
  [[nodiscard]] int tag_of(Traffic kind) const { return first_tag_ + static_cast<int>(kind); }

  std::shared_ptr<Endpoint> endpoint_;
  std::shared_ptr<TagRanges> tags_;
  std::uint64_t serial_;
  int first_tag_;
  std::vector<int> ranks_;
  std::atomic<bool> keeps_tags_ = false;
};

}  // namespace meshard::detail
