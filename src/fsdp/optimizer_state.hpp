#pragma once

#include <array>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "fsdp/model.hpp"

namespace meshard::detail {

/// What an optimizer keeps beside the shards: its parameters' moments and counts of steps. An
/// *entry* is the index of a parameter in the optimizer's list.
class OptimizerState {
 public:
  /// Collective. Refuses a parameter of another model, and one that comes twice.
  /// `may_lack_moments` says whether a step can do without them.
  OptimizerState(std::shared_ptr<Model> model, const std::vector<Param>& params,
                 std::vector<std::string_view> moment_names, bool may_lack_moments);

  /// By entry.
  [[nodiscard]] const std::vector<int>& params() const { return params_; }
  [[nodiscard]] std::size_t entry_of(const Param& param) const;
  [[nodiscard]] std::size_t entry_of(int param) const { return entry_of_[param]; }

  /// How many moments the entry's options use, while its parameter trains.
  void set_moments_used(std::size_t entry, int count) { entries_[entry].moments_used = count; }

  /// Collective, if any entry lacks moments that it needs.
  void provide_moments();

  /// The piece, its gradient and the moments that are in use.
  [[nodiscard]] kernels::UpdateTensors tensors_of(std::size_t entry) const;
  [[nodiscard]] kernels::StepCounts* steps_of(std::size_t entry) const;

  [[nodiscard]] std::size_t bytes() const;

  // As Stateful's.
  [[nodiscard]] std::vector<StateEntry> state_entries();
  void prepare_entries(const std::function<bool(const std::string&)>& is_stored);

 private:
  struct Entry {
    int moments_used = 0;
    int moments = 0;
    std::array<View, 2> pieces{};
    // What the latest load had for the parameter.
    bool has_stored_moments = false;  ///< It may have been frozen after it got them.
    bool was_saved_without_moments = false;
    bool has_stored_plain_steps = false;
  };

  void place_parts();
  [[nodiscard]] int moments_wanted(std::size_t entry) const;
  [[nodiscard]] const ModelSpec::Param& described(std::size_t entry) const {
    return shards_.spec.params()[params_[entry]];
  }

  std::shared_ptr<Model> model_;
  const Shards& shards_;
  std::vector<std::string_view> moment_names_;
  bool may_lack_moments_;
  bool is_loading_ = false;
  std::vector<int> params_;
  std::vector<int> entry_of_;  ///< By parameter, or -1.
  std::vector<Entry> entries_;
  std::vector<std::shared_ptr<Allocation>> moments_;
  /// A kernels::StepCounts for each entry. Only the device knows which steps it has skipped.
  std::shared_ptr<Allocation> steps_;
  std::shared_ptr<Allocation> parts_;  ///< A kernels::PartPlace for each entry.
};

}  // namespace meshard::detail
