#pragma once

#include <span>

#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// An all_to_all of short slices, by Bruck's algorithm. A slice that must go d members forward
/// makes one hop for each bit of d, together with all others that make that hop. So a rank sends
/// log2(members) messages. Using it needs the HostBackend's lock.
class Bruck {
 public:
  Bruck(const Members& members, const GroupChannel& channel)
      : members_(members), messages_(channel, 2) {}

  /// The least memory that `run` needs. With less than twice the input, it makes several passes.
  static std::size_t least_bytes(std::size_t members) { return 2 * members * size_of(DType::c128); }

  /// The members must have agreed on the call. `memory` has the same size on all.
  Coroutine run(ConstView input, View output, DType dtype, std::span<std::byte> memory);

  void abandon(const BufferKeeper& keeper) { messages_.abandon(keeper); }

 private:
  const Members& members_;
  MessageBatch messages_;
};

}  // namespace meshard::detail
