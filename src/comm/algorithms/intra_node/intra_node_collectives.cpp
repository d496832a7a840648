#include "comm/algorithms/intra_node/intra_node_collectives.hpp"

#include <algorithm>

namespace meshard::detail {
namespace {

// Reading the peers' inputs in place sends most bytes of all members between the domains. A chain
// sends its sums there once for each change of domain, but they may be twice as wide.
bool chain_saves_traffic(const std::vector<Place>& places) {
  std::size_t changes = 0;
  for (std::size_t index = 1; index < places.size(); ++index)
    changes += places[index].domain != places[index - 1].domain ? 1 : 0;
  return changes > 0 && 4 * changes <= places.size();
}

}  // namespace

IntraNodeCollectives::IntraNodeCollectives(Rounds& rounds, const Members& members,
                                           const ZeroCopy& zero_copy, StorePolicy stores,
                                           std::size_t chunk_bytes)
    : rounds_(rounds),
      channel_(rounds.channel()),
      members_(members),
      zero_copy_(zero_copy),
      stores_(stores),
      self_(rounds.self()),
      size_(rounds.size()),
      chunk_bytes_(chunk_bytes),
      chain_saves_traffic_(chain_saves_traffic(members.places)),
      peers_(rounds, zero_copy),
      chain_(rounds, members, chunk_bytes),
      scatters_(rounds, members, zero_copy, peers_, stores, chunk_bytes),
      terms_(size_),
      sums_(make_shared_bytes(zero_copy.is_tuned() ? channel_.layout().round_bytes : 0)) {}

Coroutine IntraNodeCollectives::run(const Call& call, Algorithm algorithm, bool into_node_copy) {
  rounds_.begin(call.signature, call.number);
  switch (algorithm) {
    case Algorithm::node_gather: return into_node_copy ? fill_node_copy(call) : gather(call);
    case Algorithm::node_scatter: return scatters_.run(call);
    case Algorithm::node_chain: return reduce_in_chain(call);
    case Algorithm::node_reduce_scatter_gather: return reduce_scatter_and_gather(call);
    case Algorithm::node_scan: return scan(call);
    default: return reduce(call);
  }
}

/// `pieces` is the number of pieces in a member's message.
std::size_t IntraNodeCollectives::chunk_for(const Call& call, const Slices& slices,
                                            std::size_t pieces) const {
  const DType dtype = call.sent_dtype();
  std::size_t bytes = round_down(channel_.layout().round_bytes / pieces, kCacheLine);
  // Short chunks let the writer and the readers overlap. A gather's root has its own slice to copy
  // meanwhile, and on a large node a round costs more than the overlap gains.
  if (call.root != kNobody && call.collective != Collective::gather && zero_copy_.is_tuned())
    bytes = std::min(bytes, pipelined_bytes(slices.longest() * size_of(dtype)));
  return elements_in(bytes, dtype);
}

}  // namespace meshard::detail
