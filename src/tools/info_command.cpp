#include "tools/info_command.hpp"

#include <thread>

#include "comm/bootstrap/build_info.hpp"
#include "core/fail.hpp"
#include "core/machine.hpp"
#include "core/settings.hpp"
#include "core/text.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::tools {
namespace {

void print_fact(std::string_view name, std::string_view value) {
  fmt::print("{:15}{}\n", name, value);
}

void print_machine() {
  print_fact("meshard", meshard_version());
  print_fact("build", MESHARD_BUILD);
  int version = 0;
  int subversion = 0;
  MPI_Get_version(&version, &subversion);
  print_fact("MPI", fmt::format("{} (MPI {}.{})", detail::mpi_library(), version, subversion));
  print_fact("host", detail::host_name());
  print_fact("CPU",
             fmt::format("{}; this process may use {} of {}", detail::cpu_name(),
                         detail::allowed_cpus().size(),
                         detail::counted(std::thread::hardware_concurrency(), "hardware thread")));
  print_fact("SIMD target", kernels::host::simd_target());
  print_fact("GPUs", detail::join(detail::describe_gpus(), fmt::format("\n{:15}", "")));
  print_fact("memory", detail::describe_bytes(detail::physical_memory()) + " of RAM and swap");
}

void print_settings() {
  const std::vector settings = detail::list_settings(detail::resolve_settings({}));
  fmt::print("\nSettings. A program's options replace the defaults, and variables replace both.\n");
  for (const auto& [variable, value, from_environment] : settings) {
    fmt::print("{:27}{:12} {}\n", variable, value.empty() ? "(none)" : value,
               from_environment ? "from the environment" : "default");
  }
  if (const std::vector unknown = detail::unknown_variables(); !unknown.empty()) {
    detail::refuse("these variables are set, but are no settings: {}", detail::join(unknown));
  }
}

}  // namespace

void add_info_command(CLI::App& app) {
  app.add_subcommand("info", "Prints the build, this machine, and every setting with its value")
      ->callback([] {
        print_machine();
        print_settings();
      });
}

}  // namespace meshard::tools
