#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Adds up the gradient of a weight that models on different meshes each hold, as the first and
/// the last stage of a pipeline hold a tied embedding. Each rank trades only the runs of its own
/// piece, with the ranks of the other meshes that keep those runs.
class SharedGrad {
 public:
  /// Collective over `across`, and blocking. A model that has no parameter of that name only
  /// takes part in this.
  SharedGrad(Shards& shards, const Mesh& mesh, GroupState& across, const std::string& name);

  [[nodiscard]] std::optional<int> param() const { return param_; }

  /// Enqueues the sum. All meshes add in one order, so they get the same bits.
  void run() const;

 private:
  /// Either half may be empty.
  struct Trade {
    ConstView sent;
    int to = kNobody;
    View received;
    int from = kNobody;
  };

  Shards& shards_;
  GroupState& across_;
  std::optional<int> param_;
  std::shared_ptr<Allocation> received_;
  std::vector<View> terms_;  ///< This rank's piece of each mesh's gradient, its own among them.
  std::vector<Trade> trades_;
};

}  // namespace meshard::detail
