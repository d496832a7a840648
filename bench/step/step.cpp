// meshard-bench step: the memory traffic of an FSDP training step, with or without compute.

#include "step.hpp"

#include <malloc.h>

#include <cstdlib>

#include "../facts.hpp"
#include "../flags.hpp"
#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "layout/mesh_shape.hpp"
#include "steppers.hpp"
#include "tools/flag_values.hpp"

namespace meshard::bench {
namespace {

struct StepFlags {
  std::string model = "gpt2-124m";
  std::string mesh = "dp";
  std::string dtype = "bf16";
  std::string prefetch = "1";
  std::string steps = "10";
  std::string compute_ms;
  std::string compare;
  std::string json;
  bool keep = false;
  bool within_node = false;
  bool offloads = false;
  bool sleeps = false;
};

/// Nothing after --help.
std::optional<StepFlags> parse_step_flags(int argc, char** argv, const Context& context) {
  StepFlags flags;
  CLI::App app("Times the gathers and reductions of an FSDP step, and checks their results.",
               "meshard-bench step");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("--model", flags.model, std::string(tools::kModelHelp) + " [gpt2-124m]");
  app.add_option("--mesh", flags.mesh,
                 "rep replicates, tp cuts, ep divides experts, any other axis shards [dp]");
  app.add_option(
      "--param-dtype", flags.dtype,
      "Of gathers and gradients; fp8 quantizes the gathers of bf16. Shards are f32 [bf16]");
  app.add_option("--prefetch", flags.prefetch, "Units gathered ahead [1]");
  app.add_flag("--keep", flags.keep, "Does not reshard after forward");
  app.add_flag("--reshard-within-node", flags.within_node,
               "Keeps the gathers of backward off the network");
  app.add_flag("--offload", flags.offloads, "With --device cuda, keeps the shards on the host");
  app.add_option("-n,--iters", flags.steps, "Timed steps [10]");
  app.add_option("--compute-ms", flags.compute_ms,
                 "Busy time for each unit, a third of it in forward; `match` for as long as the "
                 "communication takes");
  app.add_flag("--sleep", flags.sleeps, "Sleeps that time, as a host beside a GPU does")
      ->needs("--compute-ms");
  app.add_option("--device", "Where the model lies [host]")->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--compare", flags.compare,
                 "Also times the step on MPI, or without fp8, --reshard-within-node and --offload")
      ->check(CLI::IsMember({"mpi", "plain"}));
  app.add_option("--json", flags.json, "Also write the results to this file");
  return parse_flags(app, argc, argv, context) ? std::optional(flags) : std::nullopt;
}

/// Nothing for a time that is to match the communication's.
std::optional<Milliseconds> parse_compute(const std::string& text) {
  if (text == "match") return std::nullopt;
  const double time = text.empty() ? 0 : detail::parse_number<double>(text).value_or(-1);
  if (!(time >= 0 && time <= 1e6)) {
    detail::refuse("--compute-ms is \"{}\", but must be from 0 to 1000000, or the word match",
                   text);
  }
  return Milliseconds(time);
}

/// The medians over the steps.
struct StepTime {
  double whole = 0;      ///< Of the slowest rank.
  double in_passes = 0;  ///< The same.
};

double median_of_slowest(std::vector<double> times) {
  MPI_Allreduce(MPI_IN_PLACE, times.data(), static_cast<int>(times.size()), MPI_DOUBLE, MPI_MAX,
                MPI_COMM_WORLD);
  return median_of(times);
}

/// They take turns. A first step warms up, and checks every gathered element.
std::vector<StepTime> time_steps(const std::vector<std::unique_ptr<Stepper>>& steppers,
                                 Workload& workload, int steps) {
  std::vector<std::array<std::vector<double>, 2>> times(steppers.size());
  for (int step = -1; step < steps; ++step) {
    workload.is_thorough = step < 0;
    for (std::size_t index = 0; index < steppers.size(); ++index) {
      workload.next_step();
      steppers[index]->prepare();
      MPI_Barrier(MPI_COMM_WORLD);
      const detail::Clock::time_point start = detail::Clock::now();
      steppers[index]->step();
      const Milliseconds taken = detail::Clock::now() - start;
      MPI_Barrier(MPI_COMM_WORLD);
      steppers[index]->check();
      if (step < 0) continue;
      times[index][0].push_back(taken.count());
      times[index][1].push_back(steppers[index]->in_passes.count());
    }
  }
  std::vector<StepTime> medians;
  medians.reserve(times.size());
  for (const auto& each : times)
    medians.push_back({median_of_slowest(each[0]), median_of_slowest(each[1])});
  return medians;
}

/// This rank's place among those that work on different data, and their number. The ranks along
/// "ep" share one, so that an expert's gradient is a fixed part of the others'.
std::pair<int, int> data_place(const Mesh& mesh) {
  std::pair place = {0, 1};
  for (const Axis& axis : mesh.axes()) {
    if (axis.name == "tp" || axis.name == "ep") continue;
    place = {(place.first * axis.size) + mesh.coordinate(axis.name), place.second * axis.size};
  }
  return place;
}

void print_step(const Json& report) {
  print_run(report);
  const auto number = [&](const char* key) { return report[key].get<double>(); };
  fmt::print("# A time is the slowest rank's, and the median of the steps.\nstep: {:.1f} ms\n",
             number("step_ms"));
  for (const auto& [key, peer] : {std::pair{"mpi_step_ms", "on MPI"}, {"plain_step_ms", "plain"}}) {
    if (report[key].is_null()) continue;
    fmt::print("{}: {:.1f} ms, {:.2f} times as long\n", peer, number(key),
               number(key) / number("step_ms"));
  }
  if (report.contains("exposed_ms")) {
    fmt::print(
        "compute: {:.1f} ms\ncommunication: {:.1f} ms, of which {:.1f} ms stayed exposed and "
        "{:.1f}% was hidden\n",
        number("compute_ms"), number("communication_ms"), number("exposed_ms"),
        100 * number("hidden"));
  }
  fmt::print("wrong elements: {}\n", report["wrong"].dump());
}

}  // namespace

int prepare_mpi_for_step(int argc, char** argv) {
  setenv("OMPI_MCA_coll_tuned_use_dynamic_rules", "1", /*overwrite=*/0);
  setenv("OMPI_MCA_coll_tuned_reduce_scatter_block_algorithm", "2", /*overwrite=*/0);
  // Or glibc unmaps MPI's scratch memory after each call.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
  // The network moves during compute only with a progress thread. Without one, MPI is faster.
  const bool computes = std::any_of(
      argv, argv + argc, [](std::string_view flag) { return flag.starts_with("--compute-ms"); });
  return computes ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
}

void run_step_bench(const Context& context, int argc, char** argv) {
  const std::optional flags = parse_step_flags(argc, argv, context);
  if (!flags) return;
  const int steps = detail::parse_whole("-n", flags->steps, 1);
  const std::optional<Milliseconds> compute = parse_compute(flags->compute_ms);
  const Mesh mesh(context, parse_axes(flags->mesh));
  const tools::ModelShape model = tools::fit_to_mesh(tools::find_model(flags->model), mesh.axes());
  FsdpOptions options = tools::roles_by_name(mesh.axes());
  const Precision precision = tools::precision_named(flags->dtype);
  const DType dtype = precision.param.value_or(DType::f32);
  if (!detail::is_trainable_dtype(dtype))
    detail::refuse("--param-dtype is {}, but must be f32, bf16, f16 or fp8", flags->dtype);
  options.precision = {.param = dtype};
  options.prefetch = detail::parse_whole("--prefetch", flags->prefetch, 0);
  options.reshard_after_forward = !flags->keep;
  const FsdpOptions plain = options;
  options.precision = precision;
  options.reshard_within_node = flags->within_node;
  options.offload = flags->offloads;
  const bool compares = flags->compare == "mpi";
  if (compares &&
      (context.gpu() || !options.replicate.empty() || !options.tensor_parallel.empty() ||
       tools::size_of_axis(mesh.axes(), "ep") > 1)) {
    detail::refuse("--compare mpi needs the host, and a mesh without rep, tp and ep");
  }
  if (context.rank() == 0) check_writable(flags->json);

  const auto [data_rank, data_size] = data_place(mesh);
  Workload workload(context, dtype, data_rank, data_size);
  std::vector<std::unique_ptr<Stepper>> steppers;
  steppers.push_back(step_with_meshard(mesh, model, options, workload));
  if (compares) steppers.push_back(step_with_mpi(model, plain, workload));
  if (flags->compare == "plain")
    steppers.push_back(step_with_meshard(mesh, model, plain, workload));
  // The others would wait in MPI's barrier, and not hear of a rank's error.
  context.world().barrier();

  Json report = {{"operation", "step"},
                 {"model", flags->model},
                 {"mesh", detail::describe_axes(mesh.axes())},
                 {"param_dtype", flags->dtype},
                 {"prefetch", *options.prefetch},
                 {"reshard_within_node", options.reshard_within_node},
                 {"offload", options.offload},
                 {"device", name_of(context.device())},
                 {"iterations", steps},
                 {"allocated_bytes", steppers[0]->allocated()}};
  std::vector<StepTime> times = time_steps(steppers, workload, steps);
  if (!flags->compute_ms.empty()) {
    const StepTime bare = times[0];
    const double communication = bare.whole - bare.in_passes;
    const auto units = static_cast<double>(model.units.size());
    workload.compute_time = compute.value_or(Milliseconds(communication / units));
    workload.sleeps = flags->sleeps;
    times = time_steps(steppers, workload, steps);
    const double exposed =
        std::max(times[0].whole - bare.in_passes - (units * workload.compute_time.count()), 0.0);
    report.update({{"compute_ms", units * workload.compute_time.count()},
                   {"communication_ms", communication},
                   {"exposed_ms", exposed},
                   {"hidden", 1 - (exposed / communication)}});
  }
  std::uint64_t wrong = workload.wrong;
  context.world().all_reduce({&wrong, 1}, {&wrong, 1});
  report.update({{"step_ms", times[0].whole},
                 {"mpi_step_ms", compares ? Json(times[1].whole) : Json()},
                 {"plain_step_ms", flags->compare == "plain" ? Json(times[1].whole) : Json()},
                 {"wrong", wrong}});
  report.update(describe_run(context));
  if (context.rank() == 0) {
    fmt::print("# A step of {} in {}, on the mesh {}\n", flags->model, flags->dtype,
               detail::describe_axes(mesh.axes()));
    print_step(report);
    write_json(report, flags->json);
  }
  if (wrong > 0) detail::fail(ErrorCode::mismatch, "{} elements were wrong", wrong);
}

}  // namespace meshard::bench
