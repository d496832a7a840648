#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "comm/descriptors/slices.hpp"
#include "meshard/error.hpp"
#include "meshard/group.hpp"

namespace meshard::detail {

struct Record;

enum class Collective : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_v,
  all_gather,
  all_gather_v,
  /// An all_gather into memory from allocate_node_copy. Issuing it releases the old contents.
  shared_gather,
  gather,
  broadcast,
  scatter,
  all_to_all,
  all_to_all_v,
  barrier,
  // These involve only the ranks that they name.
  send,
  recv,
  exchange,
};

constexpr bool reduces(Collective each) { return each <= Collective::reduce_scatter_v; }
constexpr bool is_pairwise(Collective each) { return each >= Collective::send; }

/// What the ranks of a call must agree on, and the caller's line. It travels with the data.
struct Signature {
  std::uint64_t count = 0;
  std::uint32_t subject = 0;  ///< A hash of it, the divisor, and the counts of uneven slices.
  std::int32_t root = kNobody;
  Collective collective = Collective::barrier;
  std::uint8_t reduction = 0;  ///< Twice the Op, and 1 to accumulate: all this must fit 24 bytes.
  DType input_dtype = DType::f32;
  DType output_dtype = DType::f32;
  std::uint16_t line = 0;  ///< 0 if it is unknown, or too large.
  std::uint16_t file = 0;  ///< A hash of its name.

  [[nodiscard]] bool matches(const Signature& other) const {
    return count == other.count && subject == other.subject && root == other.root &&
           collective == other.collective && reduction == other.reduction &&
           input_dtype == other.input_dtype && output_dtype == other.output_dtype;
  }

  /// Folds what must match into a hash.
  [[nodiscard]] std::uint64_t hash(std::uint64_t before) const;
};

/// One call, as the front door hands it to a transport. A view that a rank has no use for is empty.
struct Call {
  Collective collective = Collective::barrier;
  ConstView input{};
  View output{};
  Op op = Op::sum;
  bool accumulate = false;
  SumOrder order = SumOrder::automatic;
  /// Set by a layer above, alike on all ranks, to divide an average by another number than theirs.
  /// Other reductions only compare it.
  double divisor = 0;
  /// Set by a layer above that has no further use for the input.
  bool may_overwrite_input = false;
  /// Set by a layer above, if the output is a piece of so many bytes that it fills call by call.
  std::size_t output_among = 0;
  int root = kNobody;
  int to = kNobody;
  int from = kNobody;
  /// What a layer above makes the call for, such as a unit. It must outlive the call.
  std::string_view subject{};
  Caller caller{};

  // The front door fills these in.
  std::uint64_t number = 0;  ///< Among the group's collectives; 0 for a pairwise call.
  std::string_view stream{};
  /// Where the uneven slices of each view begin, and what keeps that for an enqueued call.
  const std::size_t* input_starts = nullptr;
  const std::size_t* output_starts = nullptr;
  std::shared_ptr<const std::vector<std::size_t>> kept_starts{};
  Signature signature{};
  Record* record = nullptr;  ///< Its transport says there how it goes on.

  [[nodiscard]] std::size_t bytes() const { return std::max(input.bytes(), output.bytes()); }

  /// For a call that cuts this view into slices, on a group of `size`. Ranks that lack the view
  /// know its slices too.
  [[nodiscard]] Slices input_slices(int size) const {
    if (input_starts != nullptr) return Slices::listed(input_starts, size);
    return even_slices(output.count(), size);
  }

  [[nodiscard]] Slices output_slices(int size) const {
    if (output_starts != nullptr) return Slices::listed(output_starts, size);
    if (collective == Collective::broadcast || collective == Collective::scatter) {
      return Slices::only(root, output.count());
    }
    return even_slices(input.count(), size);
  }

  /// `count` is the other view's.
  [[nodiscard]] Slices even_slices(std::size_t count, int size) const {
    if (collective == Collective::all_to_all) return Slices::even(count / size, count);
    return Slices::even(count, count * size);
  }

  /// The dtype in which a call that does not reduce moves its data: the narrower one, if all ranks
  /// know both.
  [[nodiscard]] DType wire_dtype() const {
    const DType from_dtype = signature.input_dtype;
    return size_of(from_dtype) < size_of(signature.output_dtype) ? from_dtype
                                                                 : signature.output_dtype;
  }

  /// How much is written before any of it is read.
  [[nodiscard]] std::size_t bytes_written() const { return std::max(output.bytes(), output_among); }

  [[nodiscard]] double divisor_on(int size) const {
    if (op != Op::avg) return 1;
    return divisor != 0 ? divisor : size;
  }

  /// Works out the signature from the rest.
  void sign(int size);

  /// Of the send or the receive in a pairwise call.
  [[nodiscard]] Signature half(Collective side) const {
    const ConstView data = side == Collective::send ? input : ConstView(output);
    return {.count = data.count(),
            .collective = side,
            .input_dtype = data.dtype(),
            .output_dtype = data.dtype(),
            .line = signature.line,
            .file = signature.file};
  }

  /// Folds what the ranks must agree on into the hash of the calls before.
  [[nodiscard]] std::uint64_t hash(std::uint64_t before) const;

  /// Hashes of what member `self` sends to single peers, less those of what it receives from them.
  /// Over all members and their calls, these add up to 0 if each send has its matching receive.
  [[nodiscard]] std::uint64_t balance(int self, int size) const;
};

using meshard::name_of;
std::string_view name_of(Collective collective);

/// "all_reduce (sum) of 8 f32 into bf16".
std::string describe(const Signature& signature);

/// Without its folders.
std::string_view file_of(const Caller& caller);

}  // namespace meshard::detail
