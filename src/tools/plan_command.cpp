#include "tools/plan_command.hpp"

#include <array>
#include <memory>
#include <nlohmann/json.hpp>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "tools/drawing.hpp"
#include "tools/flag_values.hpp"
#include "tools/mesh_flag.hpp"
#include "tools/model_shape.hpp"
#include "tools/step_cost.hpp"

namespace meshard::tools {
namespace {

using Answer = nlohmann::ordered_json;

constexpr std::array kEventNames = {"gather", "forward", "backward", "reduce_scatter",
                                    "all_reduce"};

struct PlanFlags {
  std::string model;
  std::string mesh;
  std::string ranks_per_node = "8";
  std::string param_dtype;
  std::string grad_dtype;
  std::string stored_dtype;
  std::string reduce_dtype;
  std::string prefetch;
  std::string budget;
  std::string optimizer = "adamw";
  std::string device = "cuda";
  bool keep = false;
  bool local_accumulation = false;
  bool json = false;
};

detail::ModelSpec spec_for(const PlanFlags& flags) {
  const detail::MeshShape mesh = parse_sized_mesh(flags.mesh);
  const auto dtype = [](const std::string& name) {
    return name.empty() ? std::nullopt : std::optional(parse_dtype(name));
  };
  FsdpOptions options = roles_by_name(mesh.axes());
  options.precision = {dtype(flags.param_dtype), dtype(flags.grad_dtype), dtype(flags.stored_dtype),
                       dtype(flags.reduce_dtype)};
  if (!flags.prefetch.empty())
    options.prefetch = detail::parse_whole("--prefetch", flags.prefetch, 0);
  if (!flags.budget.empty()) options.memory_budget = detail::parse_bytes("--budget", flags.budget);
  options.reshard_after_forward = !flags.keep;
  options.local_accumulation = flags.local_accumulation;
  return spec_of(find_model(flags.model), mesh, options);
}

Answer memory_of(const detail::Plan& plan, const std::string& optimizer) {
  const std::map<std::string, std::size_t> moments = {{"adamw", 2}, {"momentum", 1}, {"sgd", 0}};
  std::size_t state = 0;
  for (const detail::Plan::Bucket& bucket : plan.buckets)
    state += moments.at(optimizer) * bucket.shard_count * sizeof(float);
  const FsdpMemory& memory = plan.memory;
  return {{"shards", memory.shards},           {"shard_grads", memory.shard_grads},
          {"gathered", memory.gathered},       {"pass_grads", memory.pass_grads},
          {"local_grads", memory.local_grads}, {"norms", memory.norms},
          {"build", memory.total()},           {"optimizer", state},
          {"total", memory.total() + state}};
}

Answer answer_for(const PlanFlags& flags) {
  const int ranks_per_node = detail::parse_whole("--ranks-per-node", flags.ranks_per_node, 1);
  const detail::ModelSpec spec = spec_for(flags);
  const detail::Plan plan(spec);
  std::int64_t parameters = 0;
  for (const auto& param : spec.params()) parameters += element_count(param.shape);

  Answer schedule = Answer::array();
  std::array<Traffic, kEventNames.size()> sums{};
  for (const StepEvent& event : schedule_of_step(spec, plan)) {
    const auto kind = static_cast<std::size_t>(event.kind);
    schedule.push_back({kEventNames[kind], spec.units()[event.unit].name});
    const Traffic more = traffic_of(event, spec, plan, ranks_per_node,
                                    flags.device == "host" ? Device::host : Device::cuda);
    sums[kind].inside_nodes += more.inside_nodes;
    sums[kind].between_nodes += more.between_nodes;
  }
  Answer traffic;
  std::array<std::int64_t, 2> total{};
  for (const std::size_t kind : {0, 3, 4}) {
    const std::array bytes = {std::llround(sums[kind].inside_nodes),
                              std::llround(sums[kind].between_nodes)};
    traffic[kEventNames[kind]] = {{"inside_nodes", bytes[0]}, {"between_nodes", bytes[1]}};
    total = {total[0] + bytes[0], total[1] + bytes[1]};
  }
  traffic["total"] = {{"inside_nodes", total[0]}, {"between_nodes", total[1]}};
  return {{"model", flags.model},
          {"parameters", parameters},
          {"units", plan.units.size()},
          {"mesh", detail::describe_axes(spec.mesh().axes())},
          {"ranks_per_node", ranks_per_node},
          {"device", flags.device},
          {"precision", detail::describe(spec.params().front().policy)},
          {"prefetch", plan.prefetch},
          {"memory", memory_of(plan, flags.optimizer)},
          {"traffic", traffic},
          {"schedule", schedule}};
}

/// A row for each pass, with the gathers that start before it and the reductions after it.
Table schedule_table(const Answer& schedule) {
  constexpr std::size_t kMostPasses = 40;
  Table rows = {{"starts gathering", "pass", "then starts"}};
  std::vector<std::string> gathers;
  for (const Answer& event : schedule) {
    const std::string text = event[0].get<std::string>() + " " + event[1].get<std::string>();
    if (event[0] == "gather") {
      gathers.push_back(event[1]);
    } else if (event[0] == "forward" || event[0] == "backward") {
      if (gathers.size() > 3) gathers = {gathers.front() + " to " + gathers.back()};
      rows.push_back({detail::join(std::exchange(gathers, {})), text, ""});
    } else {
      rows.back()[2] += (rows.back()[2].empty() ? "" : ", ") + text;
    }
  }
  if (rows.size() <= kMostPasses) return rows;
  // The middle of forward, and of backward, repeats itself.
  const auto half = static_cast<std::ptrdiff_t>(rows.size() / 2);
  for (const std::ptrdiff_t first : {half + 1, std::ptrdiff_t{1}}) {
    *(rows.erase(rows.begin() + first + 4, rows.begin() + first + half - 4)) = {"", "...", ""};
  }
  return rows;
}

void print_plan(const Answer& answer) {
  const auto text = [&](const char* key) {
    return answer[key].is_string() ? answer[key].get<std::string>() : answer[key].dump();
  };
  fmt::print(
      "{}: {} parameters in {} units, on the mesh {} with {} ranks a node ({}).\n{}; prefetch "
      "{}.\n\n",
      text("model"), text("parameters"), text("units"), text("mesh"), text("ranks_per_node"),
      text("device"), text("precision"), text("prefetch"));
  fmt::print("{}\n", align(schedule_table(answer["schedule"])));

  Table memory = {{"memory of a rank", "", "bytes"}};
  for (const auto& [key, purpose] :
       {std::pair{"shards", "shards"},
        {"shard_grads", "their gradients"},
        {"gathered",
         answer["device"] == "host" ? "gathered units (shared on a node)" : "gathered units"},
        {"pass_grads", "gradients of passes"},
        {"local_grads", "unreduced gradients"},
        {"norms", "gradient norms"},
        {"build", "all that build() allocates"},
        {"optimizer", "optimizer, at most"},
        {"total", "total, without activations"}}) {
    const Answer& bytes = answer["memory"][key];
    memory.push_back({purpose, detail::describe_bytes(bytes), bytes.dump()});
  }
  fmt::print("{}\n", align(memory));

  Table traffic = {{"a rank receives, each step", "inside nodes", "between nodes"}};
  for (const auto& [call, bytes] : answer["traffic"].items()) {
    traffic.push_back({call, detail::describe_bytes(bytes["inside_nodes"]),
                       detail::describe_bytes(bytes["between_nodes"])});
  }
  fmt::print("{}", align(traffic));
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  CLI::App* command =
      app.add_subcommand("plan", "Shows an FSDP step's schedule, memory and traffic");
  command->add_option("--model,MODEL", flags->model, kModelHelp)->required();
  command
      ->add_option("--mesh", flags->mesh,
                   "As in rep=4,dp=64,tp=8: rep replicates, tp cuts, any other axis shards")
      ->required();
  command->add_option("--ranks-per-node", flags->ranks_per_node,
                      "Consecutive ranks share a node [8]");
  command->add_option("--param-dtype,--precision", flags->param_dtype,
                      "In passes and gathers: f32, bf16 or f16 [as stored]");
  command->add_option("--grad-dtype", flags->grad_dtype,
                      "Of the passes' gradients [as --param-dtype]");
  command->add_option("--stored-dtype", flags->stored_dtype, "Of the shards [f32]");
  command->add_option("--reduce-dtype", flags->reduce_dtype, "Of the shards' gradients [f32]");
  command->add_option("--prefetch", flags->prefetch,
                      "Units gathered ahead [1, or what --budget allows]");
  command->add_option("--budget", flags->budget, "The most that build() may allocate, as in 40G");
  command->add_flag("--keep", flags->keep, "Does not reshard after forward");
  command->add_flag("--local-accumulation", flags->local_accumulation,
                    "Makes room for microbatches that are not reduced");
  command->add_option("--optimizer", flags->optimizer, "[adamw]")
      ->check(CLI::IsMember({"adamw", "momentum", "sgd"}));
  command->add_option("--device", flags->device, "[cuda]")->check(CLI::IsMember({"host", "cuda"}));
  command->add_flag("--json", flags->json, "Prints JSON, with the whole schedule");
  command->callback([flags] {
    const Answer answer = answer_for(*flags);
    flags->json ? fmt::print("{}\n", answer.dump(-1, ' ', false, Answer::error_handler_t::replace))
                : print_plan(answer);
  });
}

}  // namespace meshard::tools
