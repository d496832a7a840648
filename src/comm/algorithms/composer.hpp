#pragma once

#include <vector>

#include "comm/algorithms/coroutine.hpp"
#include "comm/descriptors/members.hpp"

namespace meshard::detail {

/// Builds a call from simpler collectives, its *parts*, and from local work in scratch memory. It
/// is the same on both devices, whose backends supply that work. The parts depend only on what the
/// members compare, so all run the same ones.
///
///   factor               Each piece is multiplied into scratch memory, and summed from there.
///   scan or custom op    A short input is gathered, and each member combines what it needs. A long
///                        one is transposed: an all_to_all gives each member one stretch of all
///                        inputs, which it combines, and a second part sends the results on.
///   long custom records  Those ways need room for a record of each member. Beyond a bound, members
///                        instead combine with the one 1, 2, 4, ... before them, in room for two.
///   all_to_all in place  A piece of each slice goes through scratch memory.
///
/// In each way the members' values are combined from left to right. One call at a time may run.
class Composer {
 public:
  explicit Composer(const Members& members) : members_(members) {}
  Composer(const Composer&) = delete;
  Composer& operator=(const Composer&) = delete;
  virtual ~Composer() = default;

  /// `call` must stay alive until the coroutine ends.
  Coroutine run(const Call& call);

 protected:
  /// Rows of `output.count()` elements, which lie side by side.
  struct Terms {
    ConstView first;
    int rows = 1;
    View output;
    Op op = Op::sum;
    double factor = 1;
    bool accumulate = false;
  };

  virtual Coroutine run_part(const Call& part) = 0;
  /// Fails unless all members have the call's signature.
  virtual Coroutine compare(const Call& call) = 0;

  /// The most bytes that a row should have, if the scratch memory holds so many.
  [[nodiscard]] virtual std::size_t longest_row(std::size_t rows) const = 0;
  /// The most bytes of all members' inputs together that are gathered and not transposed.
  [[nodiscard]] virtual std::size_t most_gathered() const = 0;
  /// It is aligned to a cache line, and ends the last call's use of it.
  virtual View scratch(std::size_t count, DType dtype) = 0;

  virtual void reduce(const Terms& terms) = 0;
  virtual void scan_rows(View all, std::size_t rows, Op op) = 0;
  virtual void fill_identity(View output, Op op) = 0;

 private:
  [[nodiscard]] Call part_of(const Call& call, Collective collective, ConstView input,
                             View output) const;
  [[nodiscard]] std::size_t row_length(std::size_t wanted, std::size_t rows, DType dtype,
                                       std::size_t unit = 1) const;
  void copy(ConstView input, View output, double factor = 1);
  void pack_slices(const Call& call, std::size_t offset, View rows);
  void combine_rows(const Call& call, View all, std::size_t rows);
  void combine_scattered(const Call& call, View rows, View output);

  Coroutine sum_with_factor(const Call& call);
  Coroutine scatter_with_factor(const Call& call);
  Coroutine fold_gathered(const Call& call, DType dtype);
  Coroutine fold_transposed(const Call& call, DType dtype);
  Coroutine fold_by_doubling(const Call& call);
  Coroutine shift(const Call& call, ConstView own, View left, int distance);
  Coroutine pass_on(const Call& call, View rows, View spare, View output);
  Coroutine swap_in_place(const Call& call);

  const Members& members_;
  std::vector<std::size_t> shift_starts_;  ///< The slices of a running shift: sent, then received.
};

}  // namespace meshard::detail
