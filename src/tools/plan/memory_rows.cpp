#include "tools/plan/memory_rows.hpp"

#include <map>

#include "tools/plan/activations.hpp"
#include "tools/plan/group_memory.hpp"

namespace meshard::tools {
namespace {

using OptimizerState = std::size_t (*)(const detail::ModelSpec&, const detail::Plan&);

/// An upper bound, since an optimizer keeps no moments for a shard's padding.
template <std::size_t Moments>
std::size_t bytes_of_moments(const detail::ModelSpec& /*spec*/, const detail::Plan& plan) {
  std::size_t elements = 0;
  for (const detail::Plan::Bucket& bucket : plan.buckets) elements += bucket.shard_count;
  return Moments * elements * sizeof(float);
}

const std::map<std::string, OptimizerState> kOptimizerStates = {{"adamw", bytes_of_moments<2>},
                                                                {"momentum", bytes_of_moments<1>},
                                                                {"sgd", bytes_of_moments<0>}};

}  // namespace

std::vector<std::string> optimizer_names() {
  std::vector<std::string> names;
  names.reserve(kOptimizerStates.size());
  for (const auto& [name, state] : kOptimizerStates) names.push_back(name);
  return names;
}

std::vector<MemoryRow> memory_rows(const PlanRequest& request, const Stage& stage,
                                   const detail::ModelSpec& spec, const detail::Plan& plan) {
  using enum MemoryRow::Basis;
  const FsdpMemory& memory = plan.memory;
  const bool is_host = request.device == Device::host;
  const Activations activations =
      estimate_activations(request, stage, spec.params().front().policy.param);
  return {
      {"shards", "shards", memory.shards},
      {"their gradients", "shard_grads", memory.shard_grads},
      {is_host ? "gathered units (shared on a node)" : "gathered units", "gathered",
       memory.gathered},
      {"gradients of passes", "pass_grads", memory.pass_grads},
      {"unreduced gradients", "local_grads", memory.local_grads},
      {"gradient norms", "norms", memory.norms},
      {"optimizer", "optimizer", kOptimizerStates.at(request.optimizer)(spec, plan), at_most},
      {"NCCL and staging", "groups", estimate_group_memory(request, plan), estimate},
      {"activations", "activations", activations.saved, estimate},
      {"logits and their gradients", "logits", activations.logits, estimate},
  };
}

std::size_t total_of(const std::vector<MemoryRow>& rows, MemoryRow::Place place) {
  std::size_t bytes = 0;
  for (const MemoryRow& row : rows) bytes += row.place == place ? row.bytes : 0;
  return bytes;
}

}  // namespace meshard::tools
