#include "tools/plan/report.hpp"

#include <array>
#include <map>

#include "core/text.hpp"
#include "tools/plan/activations.hpp"
#include "tools/step_cost.hpp"

namespace meshard::tools {
namespace {

constexpr std::array kEventNames = {"gather", "forward", "backward", "reduce_scatter",
                                    "all_reduce"};

template <class Value>
PlanReport value_or_null(const std::optional<Value>& value) {
  return value ? PlanReport(*value) : PlanReport();
}

PlanReport report_memory(const StagePlan& planned) {
  PlanReport memory;
  for (const MemoryRow& row : planned.rows) memory[row.key] = row.bytes;
  memory["build"] = planned.plan.memory.total();
  memory["total"] = total_of(planned.rows);
  memory["host"] = total_of(planned.rows, MemoryRow::Place::host);
  return memory;
}

PlanReport report_rows(const StagePlan& planned) {
  constexpr std::array kBases = {"build", "at_most", "estimate"};
  constexpr std::array kPlaces = {"device", "host"};
  PlanReport rows = PlanReport::array();
  for (const MemoryRow& row : planned.rows) {
    rows.push_back({{"key", row.key},
                    {"name", row.name},
                    {"bytes", row.bytes},
                    {"basis", kBases[static_cast<std::size_t>(row.basis)]},
                    {"place", kPlaces[static_cast<std::size_t>(row.place)]}});
  }
  return rows;
}

PlanReport report_stage(const PlanRequest& request, const StagePlan& planned) {
  const Stage& stage = planned.stage;
  return {{"first_layer", stage.first_layer},
          {"layers", stage.model.layers},
          {"parameters", stage.model.parameters()},
          {"microbatches_in_flight",
           request.batch ? PlanReport(microbatches_in_flight(stage, *request.batch)) : nullptr},
          {"prefetch", planned.plan.prefetch},
          {"memory_budget", value_or_null(planned.spec.options().memory_budget)},
          {"memory", report_memory(planned)}};
}

PlanReport report_batch(const std::optional<Batch>& batch) {
  if (!batch) return nullptr;
  return {{"sequences", batch->sequences},
          {"length", batch->length},
          {"microbatches", batch->microbatches},
          {"recompute", batch->recomputes}};
}

/// What to call the tensors of this one's kind, and why tp leaves them whole.
std::pair<std::string, std::string> explain_uncut(const ModelShape& model,
                                                  const ModelShape::Param& param, int tp) {
  using enum ModelShape::Kind;
  if (model.config && param.kind == attention) {
    return {"attention", fmt::format("tp={} does not divide {}", tp,
                                     detail::counted(model.config->heads, "head"))};
  }
  if (model.config && param.kind == keys_values) {
    return {"keys and values",
            fmt::format("tp={} does not divide {}", tp,
                        detail::counted(model.config->kv_heads, "key/value head"))};
  }
  if (param.kind == small)
    return {"norms, routers, positions, biases", "each rank needs them whole"};
  return {"other tensors", fmt::format("no cut is known for names such as {}", param.name)};
}

PlanReport report_uncut(const ModelShape& model, int tp, DType stored) {
  struct Uncut {
    const ModelShape::Param* first = nullptr;
    std::size_t elements = 0;
  };
  std::map<ModelShape::Kind, Uncut> by_kind;
  for (const ModelShape::Unit& unit : model.units) {
    for (const ModelShape::Param& param : unit.params) {
      if (tp == 1 || param.tp_dim) continue;
      by_kind.try_emplace(param.kind, Uncut{&param}).first->second.elements +=
          element_count(param.shape);
    }
  }
  PlanReport all = PlanReport::array();
  for (const auto& [kind, uncut] : by_kind) {
    const auto [what, why] = explain_uncut(model, *uncut.first, tp);
    all.push_back({{"what", what},
                   {"why", why},
                   {"parameters", uncut.elements},
                   {"bytes", uncut.elements * size_of(stored)}});
  }
  return all;
}

/// What the plan had to take for granted.
std::vector<std::string> assumptions_of(const ModelShape& model, int tp) {
  if (model.config && !model.config->defaults.empty()) {
    return {"The config lacks these sizes, so they are the defaults of transformers: " +
            detail::join(model.config->defaults)};
  }
  const auto has_attention = [](const ModelShape::Unit& unit) {
    return std::ranges::count(unit.params, ModelShape::Kind::attention, &ModelShape::Param::kind);
  };
  if (model.config || tp == 1 || std::ranges::none_of(model.units, has_attention)) return {};
  return {"Attention is cut as if tp divided its heads, which are unknown: " + model.why_no_config};
}

PlanReport report_traffic(const PlanRequest& request, const StagePlan& planned,
                          const std::vector<StepEvent>& events) {
  std::array<Traffic, kEventNames.size()> sums{};
  for (const StepEvent& event : events) {
    const Traffic more =
        traffic_of(event, planned.spec, planned.plan, request.ranks_per_node, request.device);
    Traffic& sum = sums[static_cast<std::size_t>(event.kind)];
    sum.inside_nodes += more.inside_nodes;
    sum.between_nodes += more.between_nodes;
  }
  PlanReport traffic;
  std::array<std::int64_t, 2> total{};
  for (const std::size_t kind : {0, 3, 4}) {
    const std::array bytes = {std::llround(sums[kind].inside_nodes),
                              std::llround(sums[kind].between_nodes)};
    traffic[kEventNames[kind]] = {{"inside_nodes", bytes[0]}, {"between_nodes", bytes[1]}};
    total = {total[0] + bytes[0], total[1] + bytes[1]};
  }
  traffic["total"] = {{"inside_nodes", total[0]}, {"between_nodes", total[1]}};
  return traffic;
}

}  // namespace

PlanReport report_of(const PlanRequest& request, const ModelShape& model,
                     const std::vector<StagePlan>& stages) {
  const StagePlan& fullest = fullest_of(stages);
  const ResolvedPrecision& precision = fullest.spec.params().front().policy;
  const int tp = size_of_axis(request.stage_axes, "tp");

  PlanReport each_stage = PlanReport::array();
  for (const StagePlan& stage : stages) each_stage.push_back(report_stage(request, stage));
  const std::vector events = schedule_of_step(fullest.spec, fullest.plan);
  PlanReport schedule = PlanReport::array();
  for (const StepEvent& event : events) {
    schedule.push_back(
        {kEventNames[static_cast<std::size_t>(event.kind)], fullest.spec.units()[event.unit].name});
  }
  return {{"model", request.model},
          {"parameters", model.parameters()},
          {"units", model.units.size()},
          {"mesh", detail::describe_axes(request.mesh.axes())},
          {"ranks_per_node", request.ranks_per_node},
          {"device", name_of(request.device)},
          {"precision", detail::describe(precision)},
          {"optimizer", request.optimizer},
          {"batch", report_batch(request.batch)},
          {"budget", value_or_null(request.budget)},
          {"assumptions", assumptions_of(model, tp)},
          {"uncut", report_uncut(model, tp, precision.stored)},
          {"stages", each_stage},
          {"fullest_stage", fullest.stage.index},
          {"prefetch", fullest.plan.prefetch},
          {"memory_budget", value_or_null(fullest.spec.options().memory_budget)},
          {"memory", report_memory(fullest)},
          {"memory_rows", report_rows(fullest)},
          {"traffic", report_traffic(request, fullest, events)},
          {"schedule", schedule}};
}

}  // namespace meshard::tools
