#include "tools/plan/memory_rows.hpp"

#include <map>

#include "fsdp/muon_plan.hpp"
#include "tools/plan/activations.hpp"
#include "tools/plan/group_memory.hpp"

namespace meshard::tools {
namespace {

/// The moments of a parameter, by optimizer. Muon leaves some parameters to AdamW.
const std::map<std::string, std::size_t> kMoments = {
    {"adamw", 2}, {"momentum", 1}, {"muon", 2}, {"sgd", 0}};

/// An upper bound, since an optimizer keeps no moments for a shard's padding.
std::size_t bytes_of_moments(const detail::Plan& plan, std::size_t moments) {
  std::size_t elements = 0;
  for (const detail::Plan::Bucket& bucket : plan.buckets) elements += bucket.shard_count;
  return moments * elements * sizeof(float);
}

/// The matrices of the layers.
std::vector<int> params_of_muon(const Stage& stage, const detail::ModelSpec& spec) {
  std::vector<int> params;
  for (int index = 0; index < std::ssize(spec.params()); ++index) {
    const detail::ModelSpec::Param& param = spec.params()[index];
    const bool is_matrix = param.shape.size() == 2 || param.shape.size() == 3;
    if (is_matrix && stage.model.units[param.unit].layer) params.push_back(index);
  }
  return params;
}

struct OptimizerMemory {
  std::size_t with_shards = 0;
  std::size_t exchange = 0;
};

/// Muon's differs between ranks. This is rank 0's, which owns the costliest matrix.
OptimizerMemory optimizer_memory(const PlanRequest& request, const Stage& stage,
                                 const detail::ModelSpec& spec, const detail::Plan& plan) {
  const std::size_t moments = bytes_of_moments(plan, kMoments.at(request.optimizer));
  if (request.optimizer != "muon") return {moments};
  // The ranks of the other stages own none of this stage's matrices.
  const detail::MeshShape mesh(
      request.stage_axes.empty() ? std::vector<Axis>{{"dp", 1}} : request.stage_axes,
      request.mesh.positions() / stage.stages);
  const detail::ModelSpec of_stage = spec_of(stage.model, mesh, request.options);
  const detail::MuonPlan muon(of_stage, detail::Plan(of_stage), params_of_muon(stage, of_stage));
  // A matrix has one moment less than with AdamW. Offloading adds a host's copy of the outbox.
  const std::size_t outbox = muon.outbox_count * sizeof(float);
  return {spec.offloads() ? moments : moments - outbox,
          outbox + ((muon.inbox_count + muon.work_count()) * sizeof(float))};
}

}  // namespace

std::vector<std::string> optimizer_names() {
  std::vector<std::string> names;
  names.reserve(kMoments.size());
  for (const auto& [name, moments] : kMoments) names.push_back(name);
  return names;
}

std::vector<MemoryRow> memory_rows(const PlanRequest& request, const Stage& stage,
                                   const detail::ModelSpec& spec, const detail::Plan& plan) {
  using enum MemoryRow::Basis;
  const FsdpMemory& memory = plan.memory;
  const bool is_host = request.device == Device::host;
  const Activations activations =
      estimate_activations(request, stage, spec.params().front().policy.param);
  const OptimizerMemory optimizer = optimizer_memory(request, stage, spec, plan);
  const MemoryRow::Place of_shards =
      spec.offloads() ? MemoryRow::Place::host : MemoryRow::Place::device;
  return {
      {"shards", "shards", memory.shards},
      {"their gradients", "shard_grads", memory.shard_grads},
      {is_host ? "gathered units (shared on a node)" : "gathered units", "gathered",
       memory.gathered},
      {"gradients of passes", "pass_grads", memory.pass_grads},
      {"unreduced gradients", "local_grads", memory.local_grads},
      {"gradient norms", "norms", memory.norms},
      {"node shards", "node_shards", memory.node_shards},
      {"staging of codes and copies", "staging", memory.staging},
      {"offloaded shards and gradients", "offloaded", memory.offloaded, build,
       MemoryRow::Place::host},
      {"optimizer", "optimizer", optimizer.with_shards, at_most, of_shards},
      {"Muon's buffers", "muon_buffers", optimizer.exchange, estimate},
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
