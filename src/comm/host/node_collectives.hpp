#pragma once

#include <vector>

#include "comm/host/ending.hpp"
#include "comm/host/rounds.hpp"
#include "comm/shm/loans.hpp"

namespace meshard::detail {

/// The collectives of a group on one node. Each goes through its buffers a chunk at a time, and
/// casts and adds as it reads a chunk: from a peer's own buffer if that was lent, and from the wire
/// if not. Members decide to lend independently, so any mix of buffers works. A call that is too
/// short for a loan is one round, in which a member waits only for what it reads.
class NodeCollectives {
 public:
  NodeCollectives(Rounds& rounds, const Members& members, const Loans& loans);

  /// The call must stay where it is until the routine ends.
  Routine run(const Call& call, bool into_node_copy);

  /// A scatter or an all_to_all. For a group that spans nodes, an all_to_all's part on this one.
  Routine deal(const Call& call);

  Routine barrier();

 private:
  using Pattern = Wire::Pattern;
  using Stores = kernels::host::Stores;

  /// Elements between two pauses, in work that needs no round. Pauses let other streams advance.
  static constexpr std::size_t kPiece = std::size_t{128} * 1024;

  /// What the members have said in a call's first round.
  struct Offers {
    bool any_lent = false;
    bool any_staged = true;
  };

  /// This member's part in an all_gather, gather or broadcast.
  struct Share {
    Share(const Call& call, int self, int size);

    Slices slices;
    ConstView input;  ///< The call's, or its own slice of the output once that is filled.
    View output;
    View own;
    DType dtype;
    Stores stores;
    bool sends;
    bool reads;
    bool eager = false;
    Location lent;
    CopyChoice::Trial trial;
  };

  /// Its part in a scatter or an all_to_all.
  struct Deal {
    Deal(const Call& dealt, const Members& members);

    const Call& call;
    Slices sent;
    Slices received;
    DType dtype;
    Stores stores;
    bool uneven;
    bool eager = false;
    std::size_t longest_sent = 0;  ///< To a neighbour.
    std::size_t longest_received = 0;
    Location lent;
    CopyChoice::Trial trial;
  };

  [[nodiscard]] int next(int peer) const { return peer + 1 == size_ ? 0 : peer + 1; }

  // node_collectives.cpp
  Routine run_alone(const Call& call);
  Routine fill_node_copy(const Call& call);
  Routine end_loans(bool lender);
  static Routine cast_in_pieces(ConstView input, View output, Stores stores);
  void post_location(Location location, DType dtype);
  Offers read_offers(Note::Form own, Pattern pattern);
  void forget_loans();
  Until arrival(bool reads, const Slices& sources);
  [[nodiscard]] bool is_eager(Pattern pattern, std::size_t bytes) const;
  [[nodiscard]] std::size_t chunk_for(Pattern pattern, DType dtype, std::size_t count,
                                      bool one_way) const;

  // node_moves.cpp
  Routine share(const Call& call);
  [[nodiscard]] Share plan_share(const Call& call);
  Note::Form post_shared(const Share& plan, std::size_t offset, std::size_t count);
  void collect_shared(const Share& plan, std::size_t offset, std::size_t count, bool own_too) const;
  [[nodiscard]] Deal plan_deal(const Call& call);
  Note::Form post_dealt(const Deal& plan, std::size_t offset, std::size_t count);
  void keep_own(const Deal& plan, std::size_t offset, std::size_t count) const;
  void check_counts(const Deal& plan) const;
  void collect_dealt(const Deal& plan, std::size_t offset, std::size_t count, bool own_too) const;
  [[nodiscard]] bool needs_another_round(const Deal& plan, std::size_t done) const;
  void receive(int peer, Pattern pattern, std::size_t label, std::size_t offset, View target,
               Stores stores) const;

  // node_reductions.cpp
  Routine reduce(const Call& call);
  Routine reduce_slices(const Call& call, Slices slices);
  Routine reduce_and_share(const Call& call);
  Note::Form post_terms(ConstView input, const Slices& slices, std::size_t offset,
                        std::size_t count, Location lent, Stores stores, bool first);
  void post_sums(const Call& call, ConstView own, View output, Stores stores);
  void add_terms(const Call& call, Pattern pattern, ConstView own, View output, Stores stores);

  Rounds& rounds_;
  Wire& wire_;
  const Members& members_;
  const Loans& loans_;
  int self_;
  int size_;
  std::array<std::size_t, 2> capacity_;  ///< By pattern.
  bool may_lend_;
  std::vector<Loan> loan_of_;  ///< By neighbour. Empty between calls.
  std::vector<const void*> terms_;
  std::vector<std::byte> sums_;  ///< This member's copy of those that it streams to a slot.

  /// One for each kind of call whose times can be compared.
  struct {
    CopyChoice all_gather, broadcast, narrowed, narrowed_in_window, gather_or_widened;
    CopyChoice all_to_all, scatter, dealt_with_cast;
    CopyChoice reduce_scatter, reduce, terms_and_sums, sums_alone;
  } choices_;
};

}  // namespace meshard::detail
