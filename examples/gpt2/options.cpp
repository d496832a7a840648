#include "options.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdio>
#include <iterator>
#include <limits>
#include <sstream>
#include <string>

#include "bad_input.hpp"

namespace gpt2 {
namespace {

constexpr int kDefaultRows = 8;
constexpr int kDefaultSeq = 64;

/// By Decay.
constexpr std::array<std::string_view, 3> kDecays = {"none", "linear", "cosine"};

// BLAS counts rows in an int.
constexpr std::int64_t kMostTokensPerRank = std::int64_t{1} << 30;

/// Decimal only: left to itself, CLI11 reads 010 as 8.
CLI::Validator whole_number(int least) {
  const auto check = [least](std::string& text) -> std::string {
    const bool digits = !text.empty() && text.size() <= 9 &&
                        text.find_first_not_of("0123456789") == std::string::npos;
    if (!digits || std::stoi(text) < least) {
      return fmt::format("\"{}\" is not a whole number from {} to 999999999", text, least);
    }
    text = std::to_string(std::stoi(text));
    return {};
  };
  return {check, ""};
}

CLI::Validator not_negative() {
  const auto check = [](const std::string& text) -> std::string {
    char* end = nullptr;
    const double value = std::strtod(text.c_str(), &end);
    if (!text.empty() && *end == '\0' && value >= 0 && std::isfinite(value)) return {};
    return fmt::format("\"{}\" is not a number of 0 or more, written like 0.5 or 1e-4", text);
  };
  return {check, ""};
}

CLI::Validator not_empty() {
  return {[](const std::string& text) { return text.empty() ? "the path is empty" : ""; }, ""};
}

std::vector<meshard::Axis> parse_mesh(const std::string& text) {
  std::vector<meshard::Axis> axes = meshard::parse_axes(text);
  for (const meshard::Axis& axis : axes) {
    if (axis.name != "rep" && axis.name != "dp" && axis.name != "tp") {
      bad_input(
          "--mesh has the unknown axis \"{}\"; the trainer has rep, dp and tp, as in dp=3,tp=2",
          axis.name);
    }
  }
  return axes;
}

}  // namespace

meshard::Device device_in(int argc, char** argv) {
  std::string_view device;
  for (int index = 1; index < argc; ++index) {
    const std::string_view argument = argv[index];
    if (argument == "--device" && index + 1 < argc) device = argv[index + 1];
    if (argument.starts_with("--device=")) device = argument.substr(argument.find('=') + 1);
  }
  return device == "cuda" ? meshard::Device::cuda : meshard::Device::host;
}

std::optional<Options> parse_options(int argc, char** argv, const meshard::Context& context,
                                     const std::string& saved) {
  Options options;
  std::string save;
  std::string resume;
  std::string weights;
  std::string tokens;
  std::string text;
  std::optional<int> steps;
  std::optional<double> learning_rate;
  std::string mesh = "dp";
  std::string dtype = "f32";
  std::string optimizer = "adamw";
  std::string decay = "none";

  CLI::App app(
      "Trains GPT-2 with meshard's FSDP, without dropout. Start it with mpirun, or alone for one "
      "rank.",
      "meshard-gpt2");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("--weights", weights, "A Hugging Face GPT-2 folder [a small random model]")
      ->type_name("DIR")
      ->check(not_empty());
  CLI::Option* tokens_flag =
      app.add_option("--tokens", tokens, "Token ids: raw uint16, .npy, or llm.c's .bin")
          ->type_name("FILE")
          ->check(not_empty());
  app.add_option("--text", text, "Any file, with its bytes as tokens [a built-in text]")
      ->type_name("FILE")
      ->check(not_empty())
      ->excludes(tokens_flag);
  CLI::Option* save_flag = app.add_option("--save", save, "Writes DIR/step-N at the end")
                               ->type_name("DIR")
                               ->check(not_empty());
  app.add_option("--save-every", options.save_every, "Also after every K steps, in the background")
      ->transform(whole_number(1))
      ->needs(save_flag);
  app.add_option("--keep", options.keep, "Deletes all but the last N of those [keeps all]")
      ->transform(whole_number(1))
      ->needs(save_flag);
  app.add_option("--resume", resume, "Goes on from a step-N, or from the newest in DIR")
      ->type_name("DIR")
      ->check(not_empty());
  app.add_option("--steps", steps, "The step to stop after [200; with --weights, 20]")
      ->transform(whole_number(0));
  app.add_option("--batch", options.batch, "Rows for all ranks together [8, rounded up to divide]")
      ->transform(whole_number(1));
  app.add_option("--seq", options.seq, "Tokens in a row [64, or the model's limit]")
      ->transform(whole_number(1));
  app.add_option("--optimizer", optimizer,
                 "With muon, AdamW keeps all but the blocks' matrices [adamw]")
      ->check(CLI::IsMember({"adamw", "muon"}));
  app.add_option("--lr", learning_rate, "The highest learning rate [3e-3; with --weights, 5e-5]")
      ->check(not_negative());
  app.add_option("--warmup", options.warmup, "Steps in which the rate rises to --lr [0]")
      ->transform(whole_number(0));
  app.add_option("--decay", decay, "How it then falls, until --steps [none]")
      ->check(CLI::IsMember(kDecays));
  app.add_option("--min-lr", options.min_learning_rate, "Where the decay ends [0]")
      ->check(not_negative());
  app.add_option("--weight-decay", options.weight_decay, "Applies to matrices only [0.1]")
      ->check(not_negative());
  app.add_option("--clip", options.clip, "The largest gradient norm; 0 for no limit [1]")
      ->check(not_negative());
  app.add_option("--microbatches", options.microbatches, "Passes over a rank's rows in a step [1]")
      ->transform(whole_number(1));
  app.add_option(
      "--mesh", mesh,
      "As in rep=2,dp=4,tp=2: replicas, shards and tensor parallelism [all ranks on dp]");
  app.add_option("--param-dtype", dtype, "What parameters and gradients travel in [f32]")
      ->check(CLI::IsMember({"f32", "bf16", "f16", "fp8"}));
  app.add_flag("--reshard-within-node", options.reshards_within_node,
               "Keeps the gathers of backward off the network");
  app.add_flag("--offload", options.offloads, "With --device cuda, keeps the shards on the host");
  app.add_option("--device", "Where the shards and the optimizer are; the CPU computes [host]")
      ->type_name("TEXT")
      ->check(CLI::IsMember({"host", "cuda"}));
  app.allow_extras();
  std::istringstream words(saved);
  std::vector<std::string> arguments(std::istream_iterator<std::string>{words}, {});
  arguments.insert(arguments.end(), argv + 1, argv + argc);
  try {
    app.parse(std::vector(arguments.rbegin(), arguments.rend()));
  } catch (const CLI::CallForHelp&) {
    if (context.rank() == 0) std::fputs(app.help().c_str(), stdout);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    bad_input("{}; see --help", error.what());
  }

  if (!app.remaining().empty()) bad_input("unknown argument {}; see --help", app.remaining()[0]);
  if (!weights.empty()) options.weights = weights;
  if (!save.empty()) options.save = save;
  if (!resume.empty()) options.resume = resume;
  if (!tokens.empty()) options.tokens = tokens;
  if (!text.empty()) options.text = text;
  options.steps = steps.value_or(options.weights ? 20 : 200);
  options.learning_rate = learning_rate.value_or(options.weights ? 5e-5 : 3e-3);
  if (options.clip == 0) options.clip = std::numeric_limits<double>::infinity();
  options.mesh = parse_mesh(mesh);
  options.quantizes = dtype == "fp8";
  options.param_dtype = options.quantizes ? meshard::DType::bf16 : meshard::parse_dtype(dtype);
  options.uses_muon = optimizer == "muon";
  options.decay = static_cast<Decay>(std::ranges::find(kDecays, decay) - kDecays.begin());
  if (options.min_learning_rate > options.learning_rate)
    bad_input("--min-lr {} is above --lr {}", options.min_learning_rate, options.learning_rate);
  return options;
}

std::string flags_to_save(const Options& options, BatchShape shape) {
  return fmt::format(
      "--steps {} --batch {} --seq {} --lr {} --weight-decay {} --clip {} --param-dtype {} "
      "--optimizer {} --warmup {} --decay {} --min-lr {}",
      options.steps, shape.global_rows, shape.seq, options.learning_rate, options.weight_decay,
      std::isfinite(options.clip) ? options.clip : 0, options.precision(),
      options.uses_muon ? "muon" : "adamw", options.warmup,
      kDecays.at(static_cast<std::size_t>(options.decay)), options.min_learning_rate);
}

BatchShape choose_batch_shape(const Options& options, const Config& config,
                              const meshard::Mesh& mesh) {
  int ranks = 1;
  int place = 0;
  for (const meshard::Axis& axis : mesh.axes()) {
    if (axis.name == "tp") continue;
    ranks *= axis.size;
    place = (place * axis.size) + mesh.coordinate(axis.name);
  }
  const std::int64_t parts = std::int64_t{ranks} * options.microbatches;
  const std::int64_t rows =
      options.batch ? *options.batch : (kDefaultRows + parts - 1) / parts * parts;
  const int seq = options.seq.value_or(std::min(kDefaultSeq, config.positions));
  if (rows % parts != 0) {
    bad_input(
        "--batch {} cannot be divided among {} ranks{}; use a multiple of {}", rows, ranks,
        options.microbatches > 1 ? fmt::format(" and {} microbatches", options.microbatches) : "",
        parts);
  }
  if (seq > config.positions) {
    bad_input("--seq {} is longer than the model's {} positions", seq, config.positions);
  }
  if (rows > std::numeric_limits<int>::max() || rows / parts * seq > kMostTokensPerRank) {
    bad_input("--batch {} with --seq {} is too many tokens for one step", rows, seq);
  }
  return {.global_rows = static_cast<int>(rows),
          .rows = static_cast<int>(rows / parts),
          .seq = seq,
          .first_row = static_cast<int>(rows / ranks * place)};
}

}  // namespace gpt2
