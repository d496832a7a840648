#include "tools/plan_command.hpp"

#include <memory>

#include "core/fail.hpp"
#include "tools/flag_values.hpp"
#include "tools/mesh_flag.hpp"
#include "tools/plan/report_text.hpp"

namespace meshard::tools {
namespace {

struct PlanFlags {
  std::string model;
  std::string mesh;
  std::string ranks_per_node = "8";
  std::string param_dtype;
  std::string grad_dtype;
  std::string stored_dtype;
  std::string reduce_dtype;
  std::string block_size;
  std::string prefetch;
  std::string budget;
  std::string optimizer = "adamw";
  std::string device = "cuda";
  std::string batch;
  std::string seq;
  std::string microbatches;
  bool recompute = false;
  bool keep = false;
  bool within_node = false;
  bool offload = false;
  bool local_accumulation = false;
  bool json = false;
};

void declare_plan_flags(CLI::App& command, PlanFlags& flags) {
  command.add_option("--model,MODEL", flags.model, kModelHelp)->required();
  command
      .add_option("--mesh", flags.mesh,
                  "As in rep=4,dp=64,tp=8: rep replicates, tp cuts tensors, pp divides layers, ep "
                  "divides experts, any other axis shards")
      ->required();
  command.add_option("--ranks-per-node", flags.ranks_per_node,
                     "Consecutive ranks share a node [8]");
  command.add_option("--param-dtype,--precision", flags.param_dtype,
                     "In passes and gathers: f32, bf16 or f16; fp8 quantizes the gathers of bf16, "
                     "and f8_e4m3 also gives passes the codes [as stored]");
  command.add_option("--block-size", flags.block_size,
                     "Quantized elements that share a scale [128]");
  command.add_option("--grad-dtype", flags.grad_dtype,
                     "Of the passes' gradients [as --param-dtype]");
  command.add_option("--stored-dtype", flags.stored_dtype, "Of the shards [f32]");
  command.add_option("--reduce-dtype", flags.reduce_dtype, "Of the shards' gradients [f32]");
  command.add_option("--prefetch", flags.prefetch,
                     "Units gathered ahead [1, or what --budget allows]");
  command.add_option(
      "--budget", flags.budget,
      "The most for a rank's total, with optimizer, NCCL and activations, as in 40G");
  command.add_flag("--keep", flags.keep, "Does not reshard after forward");
  command.add_flag("--reshard-within-node", flags.within_node,
                   "Keeps the gathers of backward off the network");
  command.add_flag("--offload", flags.offload, "Keeps the shards and the optimizer on the host");
  command.add_flag("--local-accumulation", flags.local_accumulation,
                   "Makes room for microbatches that are not reduced");
  command.add_option("--optimizer", flags.optimizer, "[adamw]")
      ->check(CLI::IsMember(optimizer_names()));
  command.add_option("--device", flags.device, "[cuda]")->check(CLI::IsMember({"host", "cuda"}));
  CLI::Option* seq =
      command.add_option("--seq", flags.seq, "Tokens in a sequence. Adds activations to the total");
  command.add_option("--batch", flags.batch, "Sequences that a rank runs forward at a time [1]")
      ->needs(seq);
  command.add_option("--microbatches", flags.microbatches, "In a step of a pipeline [its stages]")
      ->needs(seq);
  command.add_flag("--recompute", flags.recompute, "Saves only each layer's input for backward")
      ->needs(seq);
  command.add_flag("--json", flags.json, "Prints JSON, with the whole schedule");
}

FsdpOptions fsdp_options_for(const PlanFlags& flags, const std::vector<Axis>& axes) {
  const auto dtype = [](const std::string& name) {
    return name.empty() ? std::nullopt : std::optional(parse_dtype(name));
  };
  FsdpOptions options = roles_by_name(axes);
  if (!flags.param_dtype.empty()) options.precision = precision_named(flags.param_dtype);
  options.precision.grad = dtype(flags.grad_dtype);
  options.precision.stored = dtype(flags.stored_dtype);
  options.precision.reduce = dtype(flags.reduce_dtype);
  if (!flags.block_size.empty())
    options.block_size = detail::parse_whole("--block-size", flags.block_size, 1);
  options.reshard_within_node = flags.within_node;
  options.offload = flags.offload;
  if (!flags.prefetch.empty())
    options.prefetch = detail::parse_whole("--prefetch", flags.prefetch, 0);
  options.reshard_after_forward = !flags.keep;
  options.local_accumulation = flags.local_accumulation;
  return options;
}

Batch batch_for(const PlanFlags& flags, int stages) {
  const auto count = [](std::string_view flag, const std::string& text, int otherwise) {
    return text.empty() ? otherwise : detail::parse_whole(flag, text, 1);
  };
  return {.sequences = count("--batch", flags.batch, 1),
          .length = detail::parse_whole("--seq", flags.seq, 1),
          .microbatches = count("--microbatches", flags.microbatches, stages),
          .recomputes = flags.recompute};
}

PlanRequest request_for(const PlanFlags& flags) {
  const detail::MeshShape mesh = parse_sized_mesh(flags.mesh);
  PlanRequest request{.model = flags.model, .mesh = mesh, .stage_axes = mesh.axes()};
  std::erase_if(request.stage_axes, [](const Axis& axis) { return axis.name == "pp"; });
  request.options = fsdp_options_for(flags, request.stage_axes);
  request.ranks_per_node = detail::parse_whole("--ranks-per-node", flags.ranks_per_node, 1);
  request.device = flags.device == "host" ? Device::host : Device::cuda;
  request.optimizer = flags.optimizer;
  if (!flags.budget.empty()) request.budget = detail::parse_bytes("--budget", flags.budget);
  if (flags.recompute || !(flags.seq + flags.batch + flags.microbatches).empty())
    request.batch = batch_for(flags, size_of_axis(mesh.axes(), "pp"));
  return request;
}

void check_batch(const Batch& batch, const ModelShape& model) {
  if (!model.config) {
    detail::refuse("an estimate of activations needs the model's config, but {}",
                   model.why_no_config);
  }
  if (model.config->is_gpt2 && batch.length > model.config->positions) {
    detail::refuse("--seq is {}, but the model embeds only {} positions", batch.length,
                   model.config->positions);
  }
}

void run_plan(const PlanFlags& flags) {
  const PlanRequest request = request_for(flags);
  const ModelShape model = fit_to_mesh(find_model(request.model), request.stage_axes);
  if (request.batch) check_batch(*request.batch, model);
  const std::vector stages = plan_stages(request, model);
  const PlanReport report = report_of(request, model, stages);
  if (const std::optional excess = describe_excess(request, fullest_of(stages))) {
    std::string tables = describe_memory(report);
    tables.pop_back();
    throw Error(ErrorCode::invalid_argument, *excess + "\n\n" + tables);
  }
  // JSON in ASCII has no control character that could steer a terminal.
  fmt::print("{}", flags.json ? report.dump(-1, ' ', /*ensure_ascii=*/true,
                                            PlanReport::error_handler_t::replace) +
                                    "\n"
                              : describe_plan(report));
}

}  // namespace

void add_plan_command(CLI::App& app) {
  const auto flags = std::make_shared<PlanFlags>();
  CLI::App* command =
      app.add_subcommand("plan", "Shows an FSDP step's schedule, memory and traffic");
  declare_plan_flags(*command, *flags);
  command->callback([flags] { run_plan(*flags); });
}

}  // namespace meshard::tools
