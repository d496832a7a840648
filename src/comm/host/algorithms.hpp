#pragma once

#include <algorithm>
#include <vector>

#include "comm/host/rounds.hpp"
#include "comm/host/routine.hpp"
#include "comm/host/summation.hpp"
#include "core/views.hpp"

namespace meshard::detail {

/// The host's collectives, written once for every wire. Each goes through its buffers a chunk at a
/// time, and casts and adds as it reads a chunk: from a peer's own buffer if that was lent, and
/// from the wire if not. Members decide to lend independently, so any mix of buffers works.
class Algorithms {
 public:
  Algorithms(Rounds& rounds, const Members& members, const Windows& windows);

  /// The call must stay where it is until the routine ends.
  Routine run(const Call& call);

 private:
  /// A buffer cut into one slice for each member. The last slices may be short or empty.
  struct Slices {
    std::size_t length;

    /// Up to `count` elements of a member's slice, from `offset` in it.
    template <class AnyView>
    [[nodiscard]] AnyView of(AnyView whole, int member, std::size_t offset,
                             std::size_t count) const {
      return clamp(clamp(whole, member * length, length), offset, count);
    }
    template <class AnyView>
    [[nodiscard]] AnyView of(AnyView whole, int member) const {
      return of(whole, member, 0, length);
    }
  };

  Routine gather_slices(ConstView input, Slices slices, View output, bool into_node_copy);
  Routine reduce_slices(const Call& call, ConstView input, Slices slices, View output);
  Routine all_reduce_at_once(const Call& call);
  Routine all_reduce_by_slices(const Call& call);
  Routine shared_gather(const Call& call);
  Routine run_alone(const Call& call);
  Routine cast_in_pieces(ConstView input, View output);

  void collect(Slices slices, View output, std::size_t offset, std::size_t count,
               bool into_node_copy) const;
  void add_sources(const Call& call, View output);
  [[nodiscard]] bool is_small(ConstView input) const;

  Rounds& rounds_;
  Wire& wire_;
  const Members& members_;
  const Windows& windows_;
  Summation summation_;
  std::vector<const void*> sources_;  ///< By member.
};

}  // namespace meshard::detail
