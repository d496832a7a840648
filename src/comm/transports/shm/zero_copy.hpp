#pragma once

#include "comm/descriptors/members.hpp"
#include "comm/transports/shm/arena_map.hpp"
#include "comm/transports/shm/protocol_tuner.hpp"
#include "comm/transports/shm/single_copy.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// A neighbour's elements, which this rank may read where they lie.
struct PeerBuffer {
  DType dtype = DType::f32;
  const std::byte* mapped = nullptr;  ///< If they lie in a shared window.
  std::uint64_t address = 0;          ///< Otherwise, in the memory of the rank at `place`.
  int place = 0;

  explicit operator bool() const { return mapped != nullptr || address != 0; }
};

/// Lends a rank's buffers to the members of a group on its node, which spares the copy into a slot.
class ZeroCopy {
 public:
  ZeroCopy(const Members& members, const ArenaMap& arenas, const SingleCopy& single_copy,
           std::size_t chunk_bytes);

  /// Up to this many bytes for a peer, a copy costs less than the message that ends a loan.
  [[nodiscard]] std::size_t longest_copy() const { return longest_copy_; }

  /// Where the view lies in a window that all neighbours can read, if it does.
  [[nodiscard]] Location in_shared_memory(ConstView view) const {
    return arenas_.locate(view, members_.neighbour_places);
  }

  /// For data that must be staged, `bytes_each` of it for a peer. The caller finishes the trial
  /// when the call ends.
  [[nodiscard]] ProtocolTuner::Sample staging_sample(std::size_t bytes_each,
                                                     ProtocolTuner& tuner) const {
    return bytes_each < shortest_sample_ ? ProtocolTuner::Sample() : tuner.start(bytes_each, false);
  }

  /// For a view that the kernel is not to copy: its place in a window, or else a staging trial.
  [[nodiscard]] Location in_shared_memory_or_staged(ConstView view, std::size_t bytes_each,
                                                    ProtocolTuner& tuner,
                                                    ProtocolTuner::Sample& sample) const {
    const Location location = in_shared_memory(view);
    if (!location) sample = staging_sample(bytes_each, tuner);
    return location;
  }

  /// For a view that peers will only copy, `bytes_each` of it: its place in a window or in private
  /// memory, if `choice` says so.
  [[nodiscard]] Location if_tuner_chooses(const Call& call, ConstView view, std::size_t bytes_each,
                                          ProtocolTuner& tuner,
                                          ProtocolTuner::Sample& sample) const;

  /// The same, but a view in a window needs no trial.
  [[nodiscard]] Location for_copying(const Call& call, std::size_t bytes_each, ProtocolTuner& tuner,
                                     ProtocolTuner::Sample& sample) const {
    const Location location = in_shared_memory(call.input);
    return location ? location : if_tuner_chooses(call, call.input, bytes_each, tuner, sample);
  }

  [[nodiscard]] PeerBuffer follow(Location location, int neighbour, DType dtype) const;

  /// Fills the target from the loan's elements from `offset` on. Only a mapped loan is cast.
  void copy(const PeerBuffer& buffer, std::size_t offset, View target,
            kernels::host::Stores stores) const;

 private:
  const Members& members_;
  const ArenaMap& arenas_;
  const SingleCopy& single_copy_;
  std::size_t longest_copy_;
  std::size_t shortest_sample_;
  std::size_t shortest_sampled_zero_copy_;
};

}  // namespace meshard::detail
