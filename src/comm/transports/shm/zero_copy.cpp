#include "comm/transports/shm/zero_copy.hpp"

namespace meshard::detail {

// The limits follow the chunk size, so that tests reach all paths with little data.
ZeroCopy::ZeroCopy(const Members& members, const ArenaMap& arenas, const SingleCopy& single_copy,
                   std::size_t chunk_bytes)
    : members_(members),
      arenas_(arenas),
      single_copy_(single_copy),
      longest_copy_(chunk_bytes / 4) {}

Location ZeroCopy::if_tuner_chooses(const Call& call, ConstView view, std::size_t bytes_each,
                                    Readers readers, ProtocolTuner& tuner,
                                    ProtocolTuner::Sample& sample) const {
  if (bytes_each < longest_copy_) return {};
  Location location = in_shared_memory(view);
  // Only a blocking call exposes private memory. Unwinding could free the buffer of an enqueued
  // call before its stream has warned the peers.
  if (!location && single_copy_.works() && call.hints.is_blocking) {
    location = {.kind = Location::Kind::private_memory,
                .offset = reinterpret_cast<std::uintptr_t>(view.data())};
  }
  // One copy into a slot is little beside the copies of many readers, which would also contend for
  // the same pages inside the kernel.
  if (!is_tuned()) return readers == Readers::one ? location : Location();
  sample = tuner.start(bytes_each, static_cast<bool>(location));
  return sample.protocol() == ProtocolTuner::Protocol::exposed ? location : Location();
}

PeerBuffer ZeroCopy::follow(Location location, int peer, DType dtype) const {
  const int local_rank = members_.local_ranks[peer];
  if (location.kind == Location::Kind::private_memory) {
    return {.dtype = dtype, .address = location.offset, .local_rank = local_rank};
  }
  return {.dtype = dtype, .mapped = arenas_.address(local_rank, location.offset)};
}

void ZeroCopy::copy(const PeerBuffer& buffer, std::size_t offset, View target,
                    kernels::host::Stores stores) const {
  const std::size_t element = size_of(buffer.dtype);
  if (buffer.mapped != nullptr) {
    kernels::host::cast({buffer.mapped + (offset * element), target.count(), buffer.dtype}, target,
                        stores);
    return;
  }
  single_copy_.read(buffer.local_rank, buffer.address + (offset * element), target.data(),
                    target.bytes());
}

}  // namespace meshard::detail
