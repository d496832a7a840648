// Whole programs that start, end or break a job. jobs_test.cpp runs each by its name.

#include <fmt/core.h>

#include <cstdio>
#include <cstdlib>
#include <map>
#include <numeric>
#include <stdexcept>
#include <thread>

#include "meshard/meshard.hpp"
#include "support/machine.hpp"

namespace {

namespace ms = meshard;

bool is_last(const ms::Context& context) { return context.rank() == context.size() - 1; }

void stay_away() { std::this_thread::sleep_for(std::chrono::minutes(5)); }

void reduce_on_a_stream(const ms::Context& context, std::size_t count) {
  std::vector<float> values(count);
  const ms::Stream side = context.make_stream("side");
  context.world().all_reduce(values, values, {.stream = side});
  side.synchronize();
}

void print_sum(const ms::Context& context) {
  int sum = context.rank() + 1;
  context.world().all_reduce({&sum, 1}, {&sum, 1});
  if (context.rank() == 0) fmt::print("sum {}\n", sum);
}

/// Long enough for the paths on which ranks read each other's memory.
void print_long_sums(const ms::Context& context) {
  constexpr std::size_t kCount = 1 << 19;
  const ms::Group group = context.world().duplicate();
  const ms::Buffer shared = group.allocate(kCount, ms::DType::i32);
  std::ranges::fill(shared.view().as<int>(), context.rank() + 1);
  group.all_reduce(shared, shared);
  const std::vector<int> own(kCount, context.rank() + 1);
  std::vector<int> all(kCount * context.size());
  std::array<std::size_t, 2> sums{};
  // The first calls take turns with all ways of copying.
  for (int turn = 0; turn < 8; ++turn) {
    std::ranges::fill(all, 0);
    group.all_gather(own, all);
    sums[1] += std::reduce(all.begin(), all.end());
  }
  for (const int each : shared.view().as<int>()) sums[0] += each;
  if (context.rank() == 0) fmt::print("sums {} {}\n", sums[0] / kCount, sums[1] / kCount / 8);
}

void print_settings(const ms::Context& context) {
  int level = 0;
  MPI_Query_thread(&level);
  if (context.rank() != 0) return;
  fmt::print("funneled {}, timeout {}\n", level == MPI_THREAD_FUNNELED,
             context.world().timeout().count());
}

void throw_in_a_pass(const ms::Context& context) {
  ms::Fsdp model(ms::Mesh(context, {{"dp", ms::kRest}}));
  std::vector<ms::Unit> units;
  for (const char* name : {"a", "b", "c", "d"}) {
    units.push_back(model.add_unit(name));
    std::ignore = units.back().add("w", {100'000});
  }
  model.build();
  for (const ms::Unit& unit : units) {
    unit.backward([&](const ms::Pass& /*pass*/) {
      if (is_last(context) && unit.name() == "b") throw std::runtime_error("the user's own error");
    });
  }
  model.finish_backward();
}

/// The last rank comes only when the others have timed out and made their second attempt.
void retry_after_a_timeout(const ms::Context& context, const std::function<void()>& attempt) {
  MPI_Comm apart = MPI_COMM_NULL;
  MPI_Comm_dup(MPI_COMM_WORLD, &apart);
  for (int round = 0; round < 2 && !is_last(context); ++round) {
    try {
      attempt();
    } catch (const ms::Error& error) {
      if (context.rank() == 0) fmt::print("{}\n", error.what());
    }
  }
  MPI_Barrier(apart);
  attempt();
}

/// These run inside meshard::run.
using Programs = std::map<std::string, std::function<void(ms::Context&)>>;

Programs programs() {
  return {
      {"sum", print_sum},
      {"long_sums", print_long_sums},
      {"settings", print_settings},
      {"fail_on_one_rank",
       [](ms::Context& context) {
         is_last(context) ? context.fail(std::runtime_error("the user's own error"))
                          : print_sum(context);
       }},
      {"throw_in_a_pass", throw_in_a_pass},
      {"wrong_count_everywhere",
       [](ms::Context& context) {
         std::vector<float> input(7);
         std::vector<float> output(20);
         context.world().all_gather(input, output);
       }},
      {"wrong_count_with_work_in_flight",
       [](ms::Context& context) {
         const ms::Stream side = context.make_stream("side");
         std::vector<float> large(std::size_t{1} << 23);
         std::vector<float> small(7);
         context.world().all_reduce(large, large, {.stream = side});
         std::this_thread::sleep_for(std::chrono::milliseconds(1));
         context.world().all_gather(small, small);
       }},
      {"overlap_on_one_rank",
       [](ms::Context& context) {
         std::vector<float> values(20);
         const ms::View all = values;
         context.world().all_reduce(all.slice(0, 8), all.slice(is_last(context) ? 4 : 8, 8));
       }},
      {"different_counts",
       [](ms::Context& context) { reduce_on_a_stream(context, is_last(context) ? 9 : 8); }},
      {"absent_from_a_stream",
       [](ms::Context& context) {
         if (is_last(context)) stay_away();
         reduce_on_a_stream(context, 7);
       }},
      {"absent_from_a_mesh",
       [](ms::Context& context) {
         if (is_last(context)) stay_away();
         ms::Mesh(context, {{"dp", ms::kRest}});
       }},
      {"absent_from_a_group",
       [](ms::Context& context) {
         const ms::Mesh mesh(context, {{"a", ms::kRest}, {"b", 1}});
         if (is_last(context)) stay_away();
         std::ignore = mesh.group({"a", "b"});
       }},
      {"retry_a_group",
       [](ms::Context& context) {
         const ms::Mesh mesh(context, {{"a", ms::kRest}, {"b", 1}});
         retry_after_a_timeout(context, [&] { std::ignore = mesh.group({"a", "b"}); });
       }},
      {"retry_a_context",
       [](ms::Context& context) {
         retry_after_a_timeout(context, [] { ms::Context{MPI_COMM_WORLD}; });
       }},
      {"absent_from_the_end",
       [](ms::Context& context) {
         if (is_last(context)) stay_away();
       }},
      {"throw_while_others_sit_in_mpi",
       [](ms::Context& context) {
         if (context.rank() > 0) throw std::runtime_error("the user's own error");
         MPI_Barrier(MPI_COMM_WORLD);
       }},
      {"throw_with_work_on_the_device",
       [](ms::Context& context) {
         const ms::Buffer values = context.allocate(8, ms::DType::f32);
         const ms::Stream side = context.make_stream("side");
         if (is_last(context)) throw std::runtime_error("the user's own error");
         context.world().all_reduce(values, values, {.stream = side});
         side.synchronize();
       }},
  };
}

/// Their faults show late, or only when the context ends.
Programs quiet_programs() {
  return {
      {"different_ops_on_the_device",
       [](ms::Context& context) {
         const ms::Buffer values = context.allocate(8, ms::DType::f32);
         context.world().all_reduce(values, values, {is_last(context) ? ms::Op::avg : ms::Op::sum});
       }},
      {"each_its_own_root",
       [](ms::Context& context) {
         int value = 0;
         context.world().broadcast({&value, 1}, {&value, 1}, context.rank());
       }},
      {"broadcast_to_no_one",
       [](ms::Context& context) {
         int value = 0;
         if (context.rank() == 0) context.world().broadcast({&value, 1}, {&value, 1}, 0);
       }},
      {"send_what_no_one_receives",
       [](ms::Context& context) {
         const int value = 0;
         if (context.rank() == 0) context.world().send({&value, 1}, 1);
       }},
      {"receive_what_no_one_sends",
       [](ms::Context& context) {
         int value = 0;
         if (context.rank() == 0) context.world().recv({&value, 1}, 1);
         stay_away();
       }},
      {"send_bytes_for_bools",
       [](ms::Context& context) {
         const ms::Buffer values =
             context.allocate(8, context.rank() == 0 ? ms::DType::u8 : ms::DType::boolean);
         if (context.rank() == 0) context.world().send(values, 1);
         if (context.rank() == 1) context.world().recv(values, 0);
       }},
      {"unheard_mismatch_on_a_stream",
       [](ms::Context& context) {
         std::vector<float> values(is_last(context) ? 9 : 8);
         context.world().all_reduce(values, values, {.stream = context.make_stream("side")});
       }},
  };
}

struct TwoUnits {
  explicit TwoUnits(const ms::Context& context) : model(ms::Mesh(context, {{"dp", ms::kRest}})) {
    for (const ms::Unit& unit : units) std::ignore = unit.add("w", {1000});
    model.build();
  }

  ms::Fsdp model;
  std::array<ms::Unit, 2> units = {model.add_unit("a"), model.add_unit("b")};
};

void ignore_errors(const std::function<void()>& call) {
  try {
    call();
  } catch (const ms::Error&) {  // NOLINT(bugprone-empty-catch): as a careless program does.
  }
}

void poll_for_one_who_was_refused(const ms::Context& context) {
  const ms::Buffer values = context.allocate(8, ms::DType::f32);
  const ms::Stream side = context.make_stream("side");
  if (is_last(context)) {
    ignore_errors([&] { context.world().all_reduce(values, values.view().slice(0, 7)); });
    stay_away();
  }
  const ms::Event done = context.make_event();
  context.world().all_reduce(values, values, {.stream = side});
  side.record(done);
  while (!done.reached()) std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

/// No rank ends its context before all have failed, so only forwarded notices can tell them.
void hear_of_a_refusal(const ms::Context& context) {
  std::vector<float> values(8);
  int heard = 0;
  try {
    context.world().all_reduce(values, ms::View(values).slice(0, is_last(context) ? 7 : 8));
  } catch (const ms::Error& error) {
    heard = std::string_view(error.what()).find("holds 7") != std::string_view::npos ? 1 : 0;
  }
  MPI_Allreduce(MPI_IN_PLACE, &heard, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
  throw std::runtime_error(fmt::format("{} ranks know the cause", heard));
}

/// Their faults lie further from the call that waits.
Programs entangled_programs() {
  return {
      {"deadlock_beside_a_busy_rank",
       [](ms::Context& context) {
         int value = 0;
         if (context.rank() == 0) stay_away();
         context.world().recv({&value, 1}, context.rank() == 3 ? 2 : 3);
       }},
      {"wait_for_one_who_waits",
       [](ms::Context& context) {
         int value = 0;
         if (context.rank() >= 2) stay_away();
         // So that rank 0 is the first to time out.
         if (context.rank() == 1) std::this_thread::sleep_for(std::chrono::seconds(1));
         context.world().recv({&value, 1}, context.rank() == 0 ? 1 : 3);
       }},
      {"passes_in_another_order",
       [](ms::Context& context) {
         const TwoUnits made(context);
         made.units.at(is_last(context) ? 1 : 0).forward([](const ms::Pass& /*pass*/) {});
       }},
      {"clip_refused_on_one_rank",
       [](ms::Context& context) {
         TwoUnits made(context);
         if (!is_last(context)) std::ignore = made.model.clip_grad_norm(1).get();
         ignore_errors([&] { made.model.clip_grad_norm(-1); });
         stay_away();
       }},
      {"poll_for_one_who_was_refused", poll_for_one_who_was_refused},
      {"hear_of_a_refusal", hear_of_a_refusal},
      {"destroy_a_busy_model_after_a_failure",
       [](ms::Context& context) {
         const TwoUnits made(context);
         if (context.rank() == 0) made.units[0].gather();
         ignore_errors([&] { reduce_on_a_stream(context, is_last(context) ? 9 : 8); });
       }},
      {"absent_from_a_load",
       [](ms::Context& context) {
         if (is_last(context)) stay_away();
         try {
           ms::load(ms::StateDict(context.world()), "nowhere");
         } catch (const ms::Error& error) {
           fmt::print("{}", error.flight_record());
           throw;
         }
       }},
  };
}

/// Ranks 1 and 2 fail on a group of their own, and have left when rank 0 comes to the end.
void leave_after_a_failure(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  {
    ms::Context context(MPI_COMM_WORLD);
    const ms::Mesh pair(context, {{"pair", 2}}, {{1, 2}});
    std::vector<float> values(context.rank());
    if (context.rank() != 0) ignore_errors([&] { pair.group("pair").all_reduce(values, values); });
    if (context.rank() == 0) {
      MPI_Barrier(MPI_COMM_WORLD);
      try {
        context.close();
      } catch (const ms::Error& error) {
        fmt::print("{}\n", error.what());
      }
      MPI_Finalize();
      return;
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
  MPI_Finalize();
}

/// Two contexts fail, the first while one of fewer ranks is alive. So ranks have their MPI objects
/// in different places of MPI's tables, and MPI_Finalize must not depend on that order.
void finalize_after_failures(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const auto fail_a_context = [] {
    const ms::Context context(MPI_COMM_WORLD);
    ignore_errors([&] { reduce_on_a_stream(context, is_last(context) ? 9 : 8); });
  };
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, rank / 2, rank, &part);
  {
    const ms::Context healthy(part);
    fail_a_context();
  }
  fail_a_context();
  MPI_Finalize();
  if (rank == 0) fmt::print("finalized\n");
}

void outlive_mpi(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  const ms::Context context(MPI_COMM_WORLD);
  const ms::Stream stream = context.make_stream("side");
  const ms::Buffer buffer = context.world().allocate(100, ms::DType::f32);
  print_sum(context);
  MPI_Finalize();
  try {
    print_sum(context);
  } catch (const ms::Error& error) {
    if (context.rank() == 0) fmt::print("afterwards: {}\n", error.what());
  }
}

void enqueue_after_plain_init(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  for (int turn = 0; turn < 2; ++turn) reduce_on_a_stream(ms::Context(MPI_COMM_WORLD), 8);
  MPI_Finalize();
}

void own_mpi(int argc, char** argv) {
  int ended = 0;
  try {
    const ms::Context refused(argc, argv, {.timeout = std::chrono::seconds(-1)});
    std::abort();
  } catch (const ms::Error&) {
    // The attempt that succeeds ends MPI.
    const ms::Context owner(argc, argv);
    print_sum(ms::Context(argc, argv));
    print_sum(owner);
  }
  MPI_Finalized(&ended);
  if (ended == 0) std::abort();
}

/// Rank 0 times out and the others then arrive, so only some ranks know of a failure at the end.
void survive_a_timeout(int argc, char** argv) {
  const ms::Context context(argc, argv);
  if (context.rank() == 0) {
    try {
      std::ignore = context.world().allocate(1, ms::DType::f32);
    } catch (const ms::Error& error) {
      fmt::print("{}\n", error.what());
    }
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

void before_mpi() {
  try {
    ms::Context{MPI_COMM_WORLD};
  } catch (const ms::Error& error) {
    fmt::print("{}\n", error.what());
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string name = argc > 1 ? argv[1] : "";
  if (name == "outlive_mpi") {
    outlive_mpi(argc, argv);
  } else if (name == "enqueue_after_plain_init") {
    enqueue_after_plain_init(argc, argv);
  } else if (name == "own_mpi") {
    own_mpi(argc, argv);
  } else if (name == "survive_a_timeout") {
    survive_a_timeout(argc, argv);
  } else if (name == "leave_after_a_failure") {
    leave_after_a_failure(argc, argv);
  } else if (name == "finalize_after_failures") {
    finalize_after_failures(argc, argv);
  } else if (name == "funneled") {
    return ms::run(argc, argv, print_settings, {.thread_level = ms::ThreadLevel::funneled});
  } else if (name == "before_mpi") {
    before_mpi();
  } else {
    Programs all = programs();
    all.merge(quiet_programs());
    all.merge(entangled_programs());
    return ms::run(argc, argv, all.at(name), {.device = ms::test::tested_device()});
  }
  return 0;
}
