#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>

#include "meshard/dtype.hpp"
#include "meshard/peer.hpp"
#include "meshard/reduction.hpp"
#include "meshard/view.hpp"

namespace meshard::detail {

enum class Collective : std::uint8_t {
  all_reduce,
  reduce,
  reduce_scatter,
  reduce_scatter_v,
  scan,
  exclusive_scan,
  all_gather,
  all_gather_v,
  /// An all_gather into a buffer that the ranks of a node share (see allocate_node_copy). By making
  /// the call, a rank declares that it has finished reading the buffer's old contents.
  shared_gather,
  gather,
  broadcast,
  scatter,
  all_to_all,
  all_to_all_v,
  gather_v,
  scatter_v,
  barrier,
  // The point-to-point calls, which involve only the ranks that they name.
  send,
  recv,
  exchange,
  probe,
  neighbor_exchange,  ///< See NeighborWork.
};

constexpr bool reduces(Collective each) { return each <= Collective::exclusive_scan; }
constexpr bool scans(Collective each) {
  return each == Collective::scan || each == Collective::exclusive_scan;
}
/// Whether only the two ends of a slice know its length. A gather_v and a scatter_v run as an
/// all_to_all_v in which most slices are empty.
constexpr bool has_pair_counts(Collective each) {
  return each >= Collective::all_to_all_v && each <= Collective::scatter_v;
}
/// Whether each member gets another slice of an input.
constexpr bool scatters(Collective each) {
  using enum Collective;
  return each == reduce_scatter || each == reduce_scatter_v || each == scatter ||
         each == all_to_all || has_pair_counts(each);
}
constexpr bool is_pairwise(Collective each) { return each >= Collective::send; }

/// What all ranks of a call must agree on, and the caller's source line for the error if they do
/// not. It travels in each MessageHeader, so it must stay within 24 bytes.
struct Signature {
  // The bits of `reduction`, above the Op's.
  static constexpr std::uint8_t kOpBits = 15;
  static constexpr std::uint8_t kAccumulates = 16;
  static constexpr std::uint8_t kHasFactor = 32;
  static constexpr std::uint8_t kIsCustom = 64;
  static constexpr std::uint8_t kSwapsInPlace = 128;

  std::uint64_t count = 0;
  /// A hash of the call's subject, its divisor and the counts of its uneven slices.
  std::uint32_t subject = 0;
  std::int32_t root = kNobody;  ///< For a message: its tag.
  Collective collective = Collective::barrier;
  std::uint8_t reduction = 0;
  DType input_dtype = DType::f32;
  DType output_dtype = DType::f32;
  std::uint16_t line = 0;  ///< 0 if the line is unknown, or too large.
  std::uint16_t file = 0;  ///< A hash of the source file's name.

  [[nodiscard]] bool matches(const Signature& other) const {
    return count == other.count && subject == other.subject && root == other.root &&
           collective == other.collective && reduction == other.reduction &&
           input_dtype == other.input_dtype && output_dtype == other.output_dtype;
  }

  /// Folds the fields that `matches` compares into the hash `before`.
  [[nodiscard]] std::uint64_t hash(std::uint64_t before) const;
};

/// The counts of a call with pair counts, for two ranks on the host. Both ranks know both, so they
/// travel as the signature's `count`, and the call can take one step.
struct PairCounts {
  /// Stands for any count that is at least this.
  static constexpr std::uint64_t kMany = UINT32_MAX;

  static std::uint64_t pack(std::uint64_t from_first, std::uint64_t from_second) {
    return std::min(from_first, kMany) | (std::min(from_second, kMany) << 32);
  }
  static std::uint64_t from(int member, const Signature& signature) {
    return (signature.count >> (32 * member)) & kMany;
  }
};

using meshard::name_of;
std::string_view name_of(Collective collective);

/// For example, "all_reduce (sum) of 8 f32 into bf16".
std::string describe(const Signature& signature);

}  // namespace meshard::detail
