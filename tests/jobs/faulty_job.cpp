// A job in which one rank has a fault: faulty-job FAULT RANK. fault_matrix_test.cpp runs it.

#include <fmt/core.h>

#include <csignal>
#include <cstdio>
#include <fstream>
#include <stdexcept>
#include <thread>

#include "meshard/meshard.hpp"
#include "support/machine.hpp"

namespace {

namespace ms = meshard;

void print_shared_files() {
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) {
    const std::size_t path = line.find("/dev/shm/");
    if (path != std::string::npos) fmt::print("maps {}\n", line.substr(path));
  }
  std::fflush(stdout);
}

void misbehave(const std::string& fault) {
  fmt::print("fault at {}\n", std::chrono::steady_clock::now().time_since_epoch().count());
  std::fflush(stdout);
  if (fault == "stopped") std::raise(SIGSTOP);
  if (fault == "killed") std::raise(SIGKILL);
  if (fault == "throws") throw std::runtime_error("the user's own error");
  if (fault == "slow") std::this_thread::sleep_for(std::chrono::seconds(1));
}

void run_job(const ms::Context& context, const std::string& fault) {
  const ms::Group world = context.world();
  const ms::Buffer buffer = world.allocate(100, ms::DType::f32);
  const ms::View values = buffer;
  const auto reduce = [&](std::size_t count) {
    world.all_reduce(values.slice(0, count), values.slice(0, count));
  };
  const auto gather = [&] {
    world.all_gather(values.slice(0, 2), values.slice(10, std::size_t{2} * world.size()));
  };
  const std::vector<float> zeros(values.count());
  ms::cast(zeros, values);
  print_shared_files();
  reduce(7);
  if (!fault.empty()) misbehave(fault);
  if (fault == "returns") return;
  if (fault == "swaps") gather();
  if (fault != "skips") reduce(fault == "miscounts" ? 9 : 8);
  if (fault != "swaps") gather();
  reduce(7);
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): ms::run catches what its body throws.
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  ms::test::let_mismatches_hang();
  return ms::run(argc, argv,
                 [&](const ms::Context& context) {
                   run_job(context, std::to_string(context.rank()) == argv[2] ? argv[1] : "");
                 },
                 {.device = ms::test::tested_device(), .gpu_staging_bytes = 65536});
}
