#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "meshard/dist_tensor.hpp"
#include "meshard/fsdp_options.hpp"

namespace meshard {

namespace detail {
class Model;
struct ParamAccess;
}  // namespace detail

/// A parameter of an Fsdp model. Copies name the same parameter.
///
/// Its *part* is what this rank's passes see: the whole tensor, unless it is split. Its *piece* is
/// what this rank keeps: a run of the flattened part, which may be empty.
class MESHARD_API Param {
 public:
  Param() = default;
  explicit operator bool() const noexcept { return model_ != nullptr; }

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] const Shape& shape() const;  ///< Of the whole tensor.
  [[nodiscard]] const Layout& layout() const;
  [[nodiscard]] const Box& box() const;  ///< The part.
  [[nodiscard]] const ResolvedPrecision& precision() const;

  /// A frozen parameter has no gradient, and optimizers leave it alone.
  [[nodiscard]] bool trainable() const;

  /// After build() it is collective, between steps. Unfreezing what was built frozen allocates.
  void set_trainable(bool trainable) const;

  // The rest need build().

  /// The piece, in the `stored` dtype, at one address for life. With FsdpOptions::offload it lies
  /// on the host, and this call waits for the gathers that still read it. Passes see what is
  /// written to it between steps, and so does a unit that runs forward again. In the middle of a
  /// run of passes, the next units may be prefetched already: to write then, call Fsdp::invalidate
  /// first.
  [[nodiscard]] View shard() const;

  /// The piece's gradient, in the `reduce` dtype, at one address for life. It may be empty for a
  /// frozen parameter. Read it from the end of backward on, and write it only until it is zeroed.
  [[nodiscard]] View shard_grad() const;

  /// Fsdp::zero_grad for this parameter alone, between steps. All ranks call it.
  void zero_grad() const;

  /// The row-major index, in the part, of the piece's first element.
  [[nodiscard]] std::int64_t shard_offset() const;

  /// Where the piece lies in the whole tensor: box after box, each row-major.
  [[nodiscard]] std::vector<Box> shard_boxes() const;

  /// What Pass::tensor gives, also while Unit::gather holds the unit.
  [[nodiscard]] const DistTensor& gathered() const;

  /// As DistTensor's, and with the same bits, but each rank fills only its piece. All ranks call
  /// them, outside passes.
  template <class Function>
  void fill(Function value_at) const {
    fill_rows(detail::RowFiller::of(value_at));
  }
  void fill_uniform(Seed seed, double low, double high) const;
  void fill_uniform(Seed seed) const { fill_uniform(seed, 0, 1); }
  void fill_normal(Seed seed, double mean, double deviation) const;
  void fill_normal(Seed seed) const { fill_normal(seed, 0, 1); }

  friend bool operator==(const Param&, const Param&) = default;

 private:
  friend struct detail::ParamAccess;
  Param(std::shared_ptr<detail::Model> model, int index)
      : model_(std::move(model)), index_(index) {}

  void fill_rows(const detail::RowFiller& filler) const;

  std::shared_ptr<detail::Model> model_;
  int index_ = 0;
};

}  // namespace meshard
