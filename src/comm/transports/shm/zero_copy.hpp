#pragma once

#include "comm/descriptors/members.hpp"
#include "comm/transports/shm/arena_map.hpp"
#include "comm/transports/shm/protocol_tuner.hpp"
#include "comm/transports/shm/single_copy.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// A buffer of another rank on this node, which this rank may read in place.
struct PeerBuffer {
  DType dtype = DType::f32;
  const std::byte* mapped = nullptr;  ///< If the buffer is in shared memory.
  std::uint64_t address = 0;          ///< Otherwise: its address in the process at `local_rank`.
  int local_rank = 0;                 ///< The owner's local rank on the node.

  explicit operator bool() const { return mapped != nullptr || address != 0; }
};

/// Lets the members of a group on one node read each other's buffers in place, which saves the copy
/// into a slot. The owner finds its buffer's Location and posts it, and a peer passes that Location
/// to `follow` and `copy`. An empty Location means that the data must be staged. The class has no
/// mutable state, so any thread may use it.
class ZeroCopy {
 public:
  /// How many peers read each byte.
  enum class Readers : bool { one, all };

  ZeroCopy(const Members& members, const ArenaMap& arenas, const SingleCopy& single_copy,
           std::size_t chunk_bytes);

  /// Up to this many bytes for a peer, staging costs less than the acknowledgement that zero-copy
  /// needs.
  [[nodiscard]] std::size_t longest_copy() const { return longest_copy_; }

  /// Whether a ProtocolTuner chooses how data is passed. On a large node, a rank's times say more
  /// about its peers than about its own protocol, and one rank that stages makes all take rounds.
  /// There, all follow one rule.
  [[nodiscard]] bool is_tuned() const { return members_.local_ranks.size() <= 8; }

  /// The view's location, if it is in shared memory that all members on the node have mapped.
  [[nodiscard]] Location in_shared_memory(ConstView view) const {
    return arenas_.locate(view, members_.local_ranks);
  }

  /// Chooses how to stage data, of which each peer gets `bytes_each`. The caller finishes the
  /// sample when the call ends.
  [[nodiscard]] ProtocolTuner::Sample staging_sample(std::size_t bytes_each,
                                                     ProtocolTuner& tuner) const {
    return bytes_each < longest_copy_ || !is_tuned() ? ProtocolTuner::Sample()
                                                     : tuner.start(bytes_each, false);
  }

  /// For a view that process_vm_readv must not copy: its location in shared memory. If it has none,
  /// this starts a staging `sample`.
  [[nodiscard]] Location in_shared_memory_or_staged(ConstView view, std::size_t bytes_each,
                                                    ProtocolTuner& tuner,
                                                    ProtocolTuner::Sample& sample) const {
    const Location location = in_shared_memory(view);
    if (!location) sample = staging_sample(bytes_each, tuner);
    return location;
  }

  /// For a view of which each peer only copies `bytes_each`: its location in shared or private
  /// memory, if the tuner chooses zero-copy. This starts `sample` unless the data is too short to
  /// tune.
  [[nodiscard]] Location if_tuner_chooses(const Call& call, ConstView view, std::size_t bytes_each,
                                          Readers readers, ProtocolTuner& tuner,
                                          ProtocolTuner::Sample& sample) const;

  /// Like `if_tuner_chooses` for the call's input, but an input in shared memory is always read in
  /// place.
  [[nodiscard]] Location for_copying(const Call& call, std::size_t bytes_each, Readers readers,
                                     ProtocolTuner& tuner, ProtocolTuner::Sample& sample) const {
    const Location location = in_shared_memory(call.input);
    return location ? location
                    : if_tuner_chooses(call, call.input, bytes_each, readers, tuner, sample);
  }

  /// The buffer at a location that `peer` has posted. `peer` is an index into
  /// Members::local_members().
  [[nodiscard]] PeerBuffer follow(Location location, int peer, DType dtype) const;

  /// Fills the target with the buffer's elements from `offset` on. Only a buffer in shared memory
  /// can be cast. One in private memory must have the target's dtype.
  void copy(const PeerBuffer& buffer, std::size_t offset, View target,
            kernels::host::Stores stores) const;

 private:
  const Members& members_;
  const ArenaMap& arenas_;
  const SingleCopy& single_copy_;
  std::size_t longest_copy_;
};

}  // namespace meshard::detail
