#pragma once

#include <memory>
#include <span>
#include <vector>

#include "meshard/view.hpp"

namespace meshard::detail {

/// A member with which this one swaps a message in every neighbor_exchange of a group. Each of the
/// two lists the other, with the two sizes swapped.
struct Neighbor {
  int member = 0;
  std::size_t sent_bytes = 0;
  std::size_t received_bytes = 0;
  /// Whether NeighborWork::read would be quicker than a message.
  bool is_worth_reading = false;
};

/// What all runs of a group's neighbor_exchange on the host have in common.
struct NeighborPattern {
  std::span<const Neighbor> neighbors;
  // These two are equal on all members.
  std::size_t pieces = 1;
  std::size_t arrays = 1;
};

/// A message is packed in at most so many pieces.
inline constexpr std::size_t kMostNeighborPieces = 4096;

/// The data of one neighbor_exchange, or of one of its two halves. An enqueued call keeps it.
class NeighborWork : public std::enable_shared_from_this<NeighborWork> {
 public:
  struct Transfer {
    int member;
    ConstView sent;
    View received;
  };

  NeighborWork() = default;
  NeighborWork(const NeighborWork&) = delete;
  NeighborWork& operator=(const NeighborWork&) = delete;
  virtual ~NeighborWork() = default;

  // On the host, data is packed straight into the transport's memory, a piece at a time. `message`
  // is the start of the whole message. Neighbors go by their index in the group's list.
  virtual void pack(std::size_t neighbor, std::size_t piece, std::byte* message) const = 0;
  virtual void unpack(std::size_t neighbor, std::size_t piece, const std::byte* message) const = 0;
  /// Instead of both, in a run that is not reversed: takes the data from one of the neighbor's
  /// arrays.
  virtual void read(std::size_t neighbor, std::size_t array, const std::byte* start) const = 0;
  /// The work that needs no neighbor.
  virtual void copy_own(std::size_t piece) const = 0;

  std::vector<View> arrays;  ///< What is packed and unpacked.

  /// On a GPU: the messages, which the caller has packed.
  std::span<const Transfer> transfers;

  /// False for a first half, which only sends. The next call is then its second half.
  bool receives = true;
  /// Each message goes the other way. What arrives is unpacked in the order of the neighbors, and
  /// only after all of `copy_own`, because it may be added to the same elements.
  bool is_reverse = false;
};

}  // namespace meshard::detail
