#pragma once

#include <cstdint>

#include "comm/descriptors/call_site.hpp"
#include "comm/descriptors/custom_op_state.hpp"
#include "comm/descriptors/neighbor_work.hpp"
#include "comm/descriptors/signature.hpp"
#include "comm/descriptors/slices.hpp"
#include "core/arithmetic.hpp"

namespace meshard::detail {

/// Facts that let an algorithm run faster. They never change a result, and may differ between
/// ranks.
struct CallHints {
  /// The caller has no further use for the input.
  bool may_overwrite_input = false;
  /// The caller waits inside the call, so its buffers cannot be freed before the call ends.
  bool is_blocking = false;
  /// If the output is a piece of a larger array that several calls fill: that array's size in
  /// bytes.
  std::size_t whole_output_bytes = 0;
};

/// How a receive or a probe treats the length of its message.
enum class Length : std::uint8_t {
  exact,
  up_to,       ///< Of a receive: any length that fits. Of a probe: any length.
  if_arrived,  ///< Of a probe that does not wait.
};

/// The call descriptor: what one call moves or reduces. A view that this rank does not use is
/// empty.
struct Call {
  Collective collective = Collective::barrier;
  ConstView input{};
  View output{};
  Op op = Op::sum;
  bool accumulate = false;
  SumOrder order = SumOrder::automatic;
  bool has_factor = false;
  Length length = Length::exact;
  /// If not 0, an average divides by this and not by the group's size. It must be equal on all
  /// ranks, even for the other reductions, which do not divide.
  double divisor = 0;
  double factor = 1;
  const CustomOpState* custom = nullptr;
  int root = kNobody;
  int to = kNobody;
  int from = kNobody;
  int to_tag = 0;
  int from_tag = 0;
  /// For a receive with `info`: the elements of one record.
  std::uint32_t record_size = 1;
  MessageInfo* info = nullptr;
  const NeighborWork* neighbors = nullptr;
  CallHints hints{};

  // GroupState::submit derives the rest.
  std::uint64_t number = 0;  ///< Among the group's collectives; 0 for a point-to-point call.
  /// For a view with uneven slices: what Slices::listed takes.
  const std::size_t* input_starts = nullptr;
  const std::size_t* output_starts = nullptr;
  bool input_is_displaced = false;
  bool output_is_displaced = false;
  bool swaps_in_place = false;  ///< Whether it is an all_to_all in place.
  Signature signature{};

  [[nodiscard]] std::size_t bytes() const { return std::max(input.bytes(), output.bytes()); }

  /// How the input, and below the output, is cut into one slice for each member of a group of
  /// `size`. This also works on a rank whose view is empty, such as a scatter's input away from the
  /// root.
  [[nodiscard]] Slices input_slices(int size) const {
    if (input_starts != nullptr) return Slices::listed(input_starts, size, input_is_displaced);
    return even_slices(output.count(), size);
  }

  [[nodiscard]] Slices output_slices(int size) const {
    if (output_starts != nullptr) return Slices::listed(output_starts, size, output_is_displaced);
    if (collective == Collective::broadcast || collective == Collective::scatter) {
      return Slices::only(root, output.count());
    }
    return even_slices(input.count(), size);
  }

  /// For a call that does not reduce: all ranks' inputs, as slices of one buffer that holds them.
  [[nodiscard]] Slices inputs_of_all(int size) const {
    const std::size_t count = signature.count;
    if (collective == Collective::scatter) return Slices::only(root, size * count);
    if (collective == Collective::all_to_all) return Slices::even(count, size * count);
    return output_slices(size);
  }

  /// In a group of one rank: the views without the gaps that displacements leave.
  [[nodiscard]] ConstView own_input() const {
    return input_is_displaced ? input_slices(1).of(input, 0) : input;
  }
  [[nodiscard]] View own_output() const {
    return output_is_displaced ? output_slices(1).of(output, 0) : output;
  }

  /// Equal slices of one view. `count` is the number of elements in the call's other view.
  [[nodiscard]] Slices even_slices(std::size_t count, int size) const {
    if (collective == Collective::all_to_all) return Slices::even(count / size, count);
    return Slices::even(count, count * size);
  }

  /// The dtype in which a call that does not reduce moves its data: the narrower of the signature's
  /// two dtypes.
  [[nodiscard]] DType transfer_dtype() const {
    const DType from_dtype = signature.input_dtype;
    return size_of(from_dtype) < size_of(signature.output_dtype) ? from_dtype
                                                                 : signature.output_dtype;
  }

  /// The dtype in which data leaves a rank. A reduction's terms are widened where they are added.
  [[nodiscard]] DType sent_dtype() const {
    return reduces(collective) ? signature.input_dtype : transfer_dtype();
  }

  /// The dtype that a reduction adds in.
  [[nodiscard]] DType wide_dtype() const {
    return accumulator_of(signature.input_dtype, signature.output_dtype);
  }

  /// The most elements of one member's input that another member needs. It is equal on all members,
  /// and not for more than two members with pair counts.
  [[nodiscard]] std::size_t longest_piece(int size) const {
    if (has_pair_counts(collective))
      return std::max(PairCounts::from(0, signature), PairCounts::from(1, signature));
    if (input_starts != nullptr) return input_slices(size).longest();
    if (output_starts != nullptr) return output_slices(size).longest();
    if (collective == Collective::all_to_all) return signature.count / size;
    return collective == Collective::reduce_scatter ? output.count() : signature.count;
  }

  /// The one member whose input counts, or kNobody.
  [[nodiscard]] int source() const {
    return collective == Collective::broadcast || collective == Collective::scatter ? root
                                                                                    : kNobody;
  }

  /// The one member that gets an output, or kNobody.
  [[nodiscard]] int sink() const {
    return collective == Collective::reduce || collective == Collective::gather ? root : kNobody;
  }

  /// Whether a member's output takes anything from another member.
  [[nodiscard]] bool needs_peers(int member) const {
    if (scans(collective)) return member > 0;
    if (collective == Collective::gather_v) return member == root;
    if (collective == Collective::scatter_v) return member != root;
    return source() != member && (sink() == kNobody || sink() == member);
  }

  /// Whether the count or the sender of its message shows only when that arrives.
  [[nodiscard]] bool is_open_ended() const { return from == kAnySource || length != Length::exact; }

  /// The bytes that are written before any of them is read. Large outputs bypass the cache.
  [[nodiscard]] std::size_t bytes_written() const {
    return std::max(output.bytes(), hints.whole_output_bytes);
  }

  [[nodiscard]] double divisor_on(int size) const {
    if (op != Op::avg) return 1;
    return divisor != 0 ? divisor : size;
  }

  /// Computes `signature` from the other fields, apart from its `file`.
  void sign(int self, int size, const CallSite& site);

  /// The signature of one side of a point-to-point call. `side` is `send` or `recv`.
  [[nodiscard]] Signature half(Collective side) const {
    const ConstView data = side == Collective::send ? input : ConstView(output);
    return {.count = data.count(),
            .root = side == Collective::send ? to_tag : from_tag,
            .collective = side,
            .input_dtype = data.dtype(),
            .output_dtype = data.dtype(),
            .line = signature.line,
            .file = signature.file};
  }

  /// Mixes all that the ranks must agree on into the hash `before`.
  [[nodiscard]] std::uint64_t hash(std::uint64_t before) const;

  /// A checksum of transfers between pairs: the hashes of what member `self` sends to single peers,
  /// minus the hashes of what it receives from them. If every send has a matching receive, the sum
  /// over all members and calls is 0. It leaves out a receive that is open-ended, whose
  /// hash_of_transfer the backend subtracts later.
  [[nodiscard]] std::uint64_t balance(int self, int size) const;

  /// The same for the slices of one call with pair counts.
  [[nodiscard]] std::uint64_t balance_of_slices(int self, int size) const;
};

std::uint64_t hash_of_transfer(int sender, int receiver, std::size_t count, DType dtype);

}  // namespace meshard::detail
