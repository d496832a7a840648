#include "facts.hpp"

#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <thread>

#include "comm/bootstrap/build_info.hpp"
#include "core/fail.hpp"
#include "core/machine.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::bench {
namespace {

/// The variables that change either library's speed.
Json settings() {
  Json found = Json::object();
  for (const char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string_view line = *entry;
    for (const char* prefix :
         {"MESHARD_", "OMPI_MCA_coll", "OMPI_MCA_btl", "OMPI_MCA_pml", "OMPI_MCA_mpi_yield", "UCX_",
          "UCC_", "MPIR_CVAR_", "I_MPI_", "MALLOC_", "GLIBC_TUNABLES", "NCCL_"}) {
      const std::size_t equals = line.find('=');
      if (line.starts_with(prefix))
        found[std::string(line.substr(0, equals))] = line.substr(equals + 1);
    }
  }
  return found;
}

std::string text_of(const Json& json, int indent = -1) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace);
}

[[noreturn]] void refuse_file(const std::string& path) {
  detail::fail(ErrorCode::io, "cannot write {}: {}", path, std::strerror(errno));
}

}  // namespace

Json describe_run(const Context& context) {
  return {
      {"machine",
       {{"host", detail::host_name()},
        {"cpu", detail::cpu_name()},
        {"cores", std::thread::hardware_concurrency()},
        {"simd", kernels::host::simd_target()},
        {"ranks", context.size()},
        {"nodes", context.node_count()}}},
      {"versions",
       {{"meshard", meshard_version()}, {"mpi", detail::mpi_library()}, {"compiler", __VERSION__}}},
      {"settings", settings()}};
}

void print_run(const Json& report) {
  for (const char* key : {"machine", "versions", "settings"}) {
    fmt::print("# {}: {}\n", key, text_of(report[key]));
  }
}

double median_of(std::vector<double> times) {
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

void check_writable(const std::string& path) {
  if (!path.empty() && !std::ofstream(path, std::ios::app)) refuse_file(path);
}

void write_json(const Json& report, const std::string& path) {
  // The flush reports a full disk.
  if (!path.empty() && !(std::ofstream(path) << text_of(report, 2) << '\n' << std::flush))
    refuse_file(path);
}

}  // namespace meshard::bench
