// Programs that end while a save is in the background, or with an error that no call has thrown.
// endings_test.cpp runs each by its name, with a path to save to.

#include <sys/resource.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <stdexcept>

#include "meshard/meshard.hpp"
#include "support/machine.hpp"

namespace {

namespace ms = meshard;

/// Long enough to be still in the making when the program ends.
void start_a_save(const ms::Context& context, const std::string& path) {
  const ms::DistTensor field(ms::Mesh(context, {{"dp", ms::kRest}}), {4'000'000}, ms::DType::f32,
                             {{"dp"}});
  ms::StateDict state(context.world());
  state.add("model", "field", field);
  ms::save_async(state, path, {.block_bytes = 4096});
}

void limit_file_size() {
  std::signal(SIGXFSZ, SIG_IGN);
  const rlimit limit = {.rlim_cur = 1'000'000, .rlim_max = 1'000'000};
  setrlimit(RLIMIT_FSIZE, &limit);
}

void throw_on_last_rank(const ms::Context& context) {
  if (context.rank() == context.size() - 1) throw std::runtime_error("the user's own error");
}

/// Rank 0 goes first, so that it can hear of the mismatch only if it waits.
void disagree(const ms::Context& context, bool wait) {
  const ms::Buffer values = context.allocate(1 + context.rank(), ms::DType::f32);
  const ms::Stream side = context.make_stream("side");
  const auto reduce = [&] { context.world().all_reduce(values, values, {.stream = side}); };
  if (context.rank() == 0) reduce();
  MPI_Barrier(MPI_COMM_WORLD);
  try {
    if (context.rank() != 0) reduce();
    if (wait) side.synchronize();
  } catch (const ms::Error&) {  // NOLINT(bugprone-empty-catch): the program has received it.
  }
}

void run_with_a_plain_context(const std::string& name, const std::string& path,
                              const ms::ContextOptions& options) {
  const ms::Context context(options);
  if (name == "lose_a_save") {
    if (context.rank() == context.size() - 1) limit_file_size();
    start_a_save(context, path);
  } else if (name == "lose_a_save_and_exit") {
    limit_file_size();
    // The application's files are written in the background.
    ms::StateDict state(context.world());
    state.add("model", "field",
              ms::DistTensor(ms::Mesh(context, {{"dp", 1}}), {4}, ms::DType::f32, {{"dp"}}));
    ms::save_async(state, path, {.files = {{"long.txt", std::string(2'000'000, 'x')}}});
    std::exit(0);
  } else if (name == "ignore_a_mismatch" || name == "catch_a_mismatch") {
    disagree(context, /*wait=*/name == "catch_a_mismatch");
  } else {
    start_a_save(context, path);
    if (name == "exit") std::exit(3);
    throw_on_last_rank(context);
    context.world().barrier();
  }
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): one of the programs is about just that.
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string name = argv[1];
  const std::string path = argv[2];
  const ms::ContextOptions options = {.device = ms::test::tested_device()};
  if (!name.starts_with("run_")) {
    // Only a whole exit writes this.
    static std::ofstream last_words(path + ".txt", std::ios::app);
    last_words << "bye";
    run_with_a_plain_context(name, path, options);
    return 0;
  }
  const auto program = [&](const ms::Context& context) {
    if (name == "run_and_throw_on_a_full_disk" && context.rank() == 1) limit_file_size();
    start_a_save(context, path);
    throw_on_last_rank(context);
    // It waits for the first save, and for the rank that has thrown.
    name == "run_and_throw_before_a_second_save" ? start_a_save(context, path + "2")
                                                 : context.world().barrier();
  };
  return ms::run(argc, argv, program, options);
}
