#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "meshard/fsdp.hpp"

namespace meshard {

namespace detail {
struct ParamArrays;
}  // namespace detail

struct ParamStateOptions {
  /// Follows each parameter's name in a checkpoint, as ".exp_avg" does. Without one, the section
  /// that holds this state loads as a model.
  std::string suffix{};
  DType dtype = DType::f32;
  bool copies_values = false;  ///< It starts as the parameters' values, and not as zero.
};

/// An array for each parameter that is sharded exactly as the parameter is: for a moving average,
/// or the state of your own optimizer. A StateDict saves it, and loads it on any mesh.
class MESHARD_API ParamState final : public Stateful {
 public:
  /// Collective. For all parameters of a built model, or for some of them.
  explicit ParamState(Fsdp& model, const ParamStateOptions& options = {});
  explicit ParamState(const std::vector<Param>& params, const ParamStateOptions& options = {});

  /// Element i belongs to element i of Param::shard, and lies on the same device.
  [[nodiscard]] View shard(const Param& param) const;

  /// On this rank.
  [[nodiscard]] std::size_t bytes() const;

  [[nodiscard]] std::vector<StateEntry> state_entries() override;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::ParamArrays> state_;
};

}  // namespace meshard
