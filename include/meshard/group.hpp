#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <source_location>
#include <string>
#include <vector>

#include "meshard/buffer.hpp"
#include "meshard/reduction.hpp"
#include "meshard/stream.hpp"
#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct Access;
class GroupState;
}  // namespace detail

struct GatherOptions {
  Stream stream{};  ///< With a stream the call is enqueued; without, it is done on return.
};

struct ReduceOptions {
  Op op = Op::sum;
  Stream stream{};  ///< With a stream the call is enqueued; without, it is done on return.
  SumOrder order = SumOrder::automatic;
};

struct ReduceScatterOptions {
  Op op = Op::sum;
  bool accumulate = false;  ///< Add the result to the output's old value. Not in place.
  Stream stream{};          ///< With a stream the call is enqueued; without, it is done on return.
  SumOrder order = SumOrder::automatic;
};

struct AllocateOptions {
  std::optional<Device> device{};  ///< By default the context's.

  /// A promise that lets meshard register GPU memory with NCCL: all ranks ask for one count, and in
  /// each call on the group, either all pass the same slice of this buffer, or none uses it.
  bool symmetric = false;
};

/// Ranks that communicate together. Comes from a Context or a Mesh; copies name the same group.
///
/// Every rank of the group makes the same collective calls in the same order, whatever their
/// streams, with the same counts, dtypes, device and options, apart from the stream.
/// Input and output may have different float dtypes: the cast happens on the way.
/// They must not overlap, except in the in-place form of each call, which needs one dtype.
/// One thread at a time may use a group.
///
/// The views say which device a call runs on. On GPUs, ranks also keep one order among the calls of
/// all their groups, and a call without a stream runs on CUDA's legacy default stream.
///
/// A call that is refused has done nothing. After a mismatch, a timeout or dropped work, the ranks
/// are out of step, and each collective on the group throws that first error again.
/// Calls on GPUs are compared only when the context ends.
class Group {
 public:
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// The context rank of each member, in group order.
  [[nodiscard]] const std::vector<int>& ranks() const;

  /// Puts rank r's input into slice r of every rank's output, which is size() times as long.
  /// In place, the input is slice rank() of the output.
  void all_gather(ConstView input, View output, const GatherOptions& options = {},
                  std::source_location caller = std::source_location::current()) const;

  /// Reduces slice r of all inputs into rank r's output. The input is size() times as long.
  /// In place, the output is slice rank() of the input.
  void reduce_scatter(ConstView input, View output, const ReduceScatterOptions& options = {},
                      std::source_location caller = std::source_location::current()) const;

  /// Reduces all inputs into every rank's output, with the same bits on each.
  /// In place, input and output are the same view.
  void all_reduce(ConstView input, View output, const ReduceOptions& options = {},
                  std::source_location caller = std::source_location::current()) const;

  /// Collective and blocking. Ranks may ask for different counts.
  /// On the host, any group whose ranks on this node all belong to this one reads the buffer, or a
  /// slice of it, in place. On a GPU it comes from ncclMemAlloc, after all pending work is done.
  [[nodiscard]] Buffer allocate(std::size_t count, DType dtype,
                                const AllocateOptions& options = {}) const;

 private:
  friend struct detail::Access;
  Group() = default;
  std::shared_ptr<detail::GroupState> state_;
};

}  // namespace meshard
