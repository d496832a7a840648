#include "tools/plan/stage_plan.hpp"

#include <algorithm>

#include "core/text.hpp"

namespace meshard::tools {
namespace {

/// A program builds a stage on a sub-mesh. Planning on the whole mesh, with pp as an axis that
/// neither shards nor sums, gives the same memory, and keeps the ranks on their real nodes.
FsdpOptions on_whole_mesh(const PlanRequest& request, FsdpOptions options) {
  if (request.stage_axes.size() < request.mesh.axes().size())
    options.tensor_parallel.emplace_back("pp");
  return options;
}

/// Only the stage's own ranks decide its plan, so each position gets the node of that stage's rank.
detail::Placement placement_of(const PlanRequest& request, const Stage& stage) {
  const detail::MeshShape& mesh = request.mesh;
  const int stride = stage.stages > 1 ? mesh.stride(mesh.index_of("pp")) : 1;
  detail::Placement placement{.device = request.device};
  // Only node shards depend on the nodes, and finding those of a huge mesh takes time.
  for (int position = 0; request.options.reshard_within_node && position < mesh.positions();
       ++position) {
    const int rank = position + ((stage.index - (position / stride % stage.stages)) * stride);
    placement.nodes.push_back(rank / request.ranks_per_node);
  }
  return placement;
}

StagePlan plan_within_budget(const PlanRequest& request, const Stage& stage) {
  if (!request.budget) return {request, stage, request.options};
  FsdpOptions options = request.options;
  options.prefetch = 0;
  StagePlan smallest(request, stage, options);
  const std::size_t least = total_of(smallest.rows);
  if (least > *request.budget) return smallest;
  // Only build()'s memory grows with the prefetch, so build() may have all that is left.
  options.prefetch = request.options.prefetch;
  options.memory_budget = smallest.plan.memory.total() + (*request.budget - least);
  return {request, stage, options};
}

std::vector<std::string> ways_to_save(const PlanRequest& request, const StagePlan& planned) {
  std::vector<std::string> ways = {"raise the budget", "shard over more ranks"};
  if (request.batch) {
    ways.emplace_back(request.batch->sequences > 1 ? "lower --batch" : "lower --seq");
    if (!request.batch->recomputes) ways.emplace_back("add --recompute");
  }
  if (!request.options.reshard_after_forward) ways.emplace_back("drop --keep");
  if (request.options.reshard_within_node) ways.emplace_back("drop --reshard-within-node");
  if (request.device == Device::cuda && !request.options.offload)
    ways.emplace_back("add --offload");
  if (request.options.local_accumulation) ways.emplace_back("drop --local-accumulation");
  if (planned.spec.params().front().policy.param == DType::f32)
    ways.emplace_back("add --precision bf16");
  const auto in_backward = [](const detail::Plan::Unit& unit) {
    return unit.gather_bytes + unit.grad_bytes;
  };
  const auto largest = std::ranges::max_element(planned.plan.units, {}, in_backward);
  ways.push_back(fmt::format("or divide {}, the largest, which takes {} in a backward pass",
                             planned.spec.units()[largest - planned.plan.units.begin()].label,
                             detail::describe_bytes(in_backward(*largest))));
  return ways;
}

}  // namespace

StagePlan::StagePlan(const PlanRequest& request, Stage of, const FsdpOptions& options)
    : stage(std::move(of)),
      spec(spec_of(stage.model, request.mesh, on_whole_mesh(request, options),
                   placement_of(request, stage))),
      plan(spec),
      rows(memory_rows(request, stage, spec, plan)) {}

std::vector<StagePlan> plan_stages(const PlanRequest& request, const ModelShape& model) {
  const std::vector stages = divide_into_stages(model, size_of_axis(request.mesh.axes(), "pp"));
  std::vector<StagePlan> plans;
  plans.reserve(stages.size());
  for (const Stage& stage : stages) plans.push_back(plan_within_budget(request, stage));
  return plans;
}

const StagePlan& fullest_of(const std::vector<StagePlan>& stages) {
  return *std::ranges::max_element(stages, {},
                                   [](const StagePlan& each) { return total_of(each.rows); });
}

std::optional<std::string> describe_excess(const PlanRequest& request, const StagePlan& planned) {
  const std::size_t total = total_of(planned.rows);
  if (!request.budget || total <= *request.budget) return std::nullopt;
  return fmt::format(
      "the budget is {}, but even without prefetch a rank{} needs {}, which is {} more; {}",
      detail::describe_bytes(*request.budget),
      planned.stage.stages > 1 ? fmt::format(" of stage {}", planned.stage.index) : "",
      detail::describe_bytes(total), detail::describe_bytes(total - *request.budget),
      detail::join(ways_to_save(request, planned)));
}

}  // namespace meshard::tools
