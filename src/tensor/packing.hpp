#pragma once

#include <vector>

#include "comm/api/communicator.hpp"
#include "layout/transfer.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard::detail {

/// The elements that a stretch of `count` gives to each of `rounds`. Both its ends work that out.
std::size_t step_of(std::size_t count, std::size_t rounds);

/// One view of a transfer's collective: stretches side by side, in the order of their peers in the
/// group. That is the tensor's own memory where they lie so, and scratch memory otherwise.
class Packing {
 public:
  using Packed = kernels::BoxTable::Packed;

  Packing() = default;

  /// `packed` is the scratch memory's side in a copy. With Packed::neither the stretches are not
  /// the tensor's, and the caller fills the scratch memory.
  Packing(std::vector<Stretch> stretches, const Members& group, const TensorState& tensor,
          Packed packed);

  [[nodiscard]] std::size_t stretches() const { return members_.size(); }
  [[nodiscard]] bool needs_scratch(std::size_t rounds) const;

  /// What it would need in all, if it needed any.
  [[nodiscard]] std::size_t bytes() const;

  /// Says how many bytes of scratch memory it then needs.
  std::size_t cut_into(std::size_t rounds);
  void lay_on(View bytes);

  /// The view that the collective gets in that round. This also sets `counts()` for the round.
  [[nodiscard]] View view_in(std::size_t round, View memory);
  [[nodiscard]] Counts counts() const { return counts_; }

  /// Packs or unpacks the round, unless the view is the tensor's own memory.
  void copy(DeviceStream& stream, std::size_t round, View memory) const;

  /// Calls body(member, Stretch::result, count) for each stretch, in their order.
  template <class Body>
  void for_each(std::size_t round, const Body& body) const {
    for (std::size_t index = 0; index < members_.size(); ++index) {
      body(members_[index], results_[index], table_.entries[index].count_in(round));
    }
  }

 private:
  /// Where the stretch begins in the tensor's memory, if it is contiguous there.
  [[nodiscard]] std::size_t start_of(const kernels::BoxCopy& stretch) const;

  kernels::BoxTable table_;
  std::vector<int> members_;
  std::vector<std::size_t> results_;
  std::vector<std::size_t> counts_;  ///< By member.
  bool contiguous_ = true;           ///< All stretches together are one run of the tensor's memory.
  bool uses_scratch_ = false;
  View scratch_;
};

}  // namespace meshard::detail
