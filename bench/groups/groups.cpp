// meshard-bench groups: makes and drops groups, beside MPI's communicators.

#include "groups.hpp"

#include "../facts.hpp"
#include "../flags.hpp"
#include "core/deadline.hpp"
#include "meshard/meshard.hpp"
#include "tools/flag_values.hpp"

namespace meshard::bench {
namespace {

/// One way to make a group of all ranks, with MPI's nearest equivalent.
struct WayToMake {
  std::string name;
  std::function<Group()> group;
  std::function<void(MPI_Comm&)> communicator;
};

std::vector<WayToMake> ways_to_make(const Context& context, MPI_Group all_ranks) {
  const Group world = context.world();
  return {{"duplicate", [=] { return world.duplicate(); },
           [](MPI_Comm& made) { MPI_Comm_dup(MPI_COMM_WORLD, &made); }},
          {"split", [=] { return world.split(0); },
           [](MPI_Comm& made) { MPI_Comm_split(MPI_COMM_WORLD, 0, 0, &made); }},
          {"make_group", [&context, world] { return context.make_group(world.ranks()); },
           [=](MPI_Comm& made) { MPI_Comm_create_group(MPI_COMM_WORLD, all_ranks, 0, &made); }},
          {"equal mesh", [&context] { return Mesh(context, {{"dp", kRest}}).group("dp"); },
           [size = world.size()](MPI_Comm& made) {
             const int periodic = 0;
             MPI_Cart_create(MPI_COMM_WORLD, 1, &size, &periodic, 0, &made);
           }}};
}

class GroupTimer {
 public:
  GroupTimer(const Context& context, int rounds)
      : world_(context.world()),
        rounds_(rounds),
        on_host_(context.allocate_pinned(1, DType::i32)),
        on_device_(context.allocate(1, DType::i32)) {}

  /// With `use`, each group and communicator also counts its ranks by an all_reduce.
  Json measure(const WayToMake& way, bool use) {
    std::vector<double> own;
    std::vector<double> peer;
    for (int round = 0; round < rounds_; ++round) {
      own.push_back(microseconds_of([&] {
        const Group group = way.group();
        check(use ? count_ranks(group) : group.size());
      }));
      peer.push_back(microseconds_of([&] {
        MPI_Comm made = MPI_COMM_NULL;
        way.communicator(made);
        int count = 1;
        use ? MPI_Allreduce(MPI_IN_PLACE, &count, 1, MPI_INT, MPI_SUM, made)
            : MPI_Comm_size(made, &count);
        check(count);
        MPI_Comm_free(&made);
      }));
    }
    return {{"way", way.name},
            {"with_all_reduce", use},
            {"time_us", median_of(own)},
            {"mpi_time_us", median_of(peer)}};
  }

 private:
  /// The slowest rank's.
  double microseconds_of(const std::function<void()>& work) const {
    world_.barrier();
    const detail::Clock::time_point start = detail::Clock::now();
    work();
    double taken = 1e6 * detail::Seconds(detail::Clock::now() - start).count();
    world_.all_reduce({&taken, 1}, {&taken, 1}, {.op = Op::max});
    return taken;
  }

  [[nodiscard]] int count_ranks(const Group& group) const {
    int& count = on_host_.view().as<int>()[0];
    count = 1;
    cast(on_host_, on_device_);
    group.all_reduce(on_device_, on_device_);
    cast(on_device_, on_host_);
    return count;
  }

  void check(int count) const {
    if (count == world_.size()) return;
    detail::fail(ErrorCode::mismatch, "a group of {} ranks counted {}", world_.size(), count);
  }

  Group world_;
  int rounds_;
  Buffer on_host_;
  Buffer on_device_;
};

void print_groups(const Json& report) {
  print_run(report);
  fmt::print("# Making and dropping a group of all ranks. A time is the slowest rank's median.\n");
  fmt::print("{:32}{:>10}{:>10}\n", "", "us", "MPI, us");
  for (const Json& row : report["results"]) {
    fmt::print("{:32}{:10.1f}{:10.1f}\n",
               row["way"].get<std::string>() + (row["with_all_reduce"] ? ", one all_reduce" : ""),
               row["time_us"].get<double>(), row["mpi_time_us"].get<double>());
  }
}

}  // namespace

void run_groups_bench(const Context& context, int argc, char** argv) {
  std::string rounds = "1000";
  std::string json;
  CLI::App app("Times making and dropping groups, beside MPI.", "meshard-bench groups");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("-n,--iters", rounds, "Rounds, in which meshard and MPI take turns [1000]");
  app.add_option("--device", "The context's device [host]")->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--json", json, "Also write the results to this file");
  if (!parse_flags(app, argc, argv, context)) return;
  const int count = detail::parse_whole("-n", rounds, 1);
  if (context.rank() == 0) check_writable(json);

  Json report = {
      {"operation", "groups"}, {"device", name_of(context.device())}, {"iterations", count}};
  MPI_Group all_ranks = MPI_GROUP_NULL;
  MPI_Comm_group(MPI_COMM_WORLD, &all_ranks);
  GroupTimer timer(context, count);
  for (const WayToMake& way : ways_to_make(context, all_ranks)) {
    for (const bool use : {false, true}) report["results"].push_back(timer.measure(way, use));
  }
  MPI_Group_free(&all_ranks);
  report.update(describe_run(context));
  if (context.rank() != 0) return;
  print_groups(report);
  write_json(report, json);
}

}  // namespace meshard::bench
