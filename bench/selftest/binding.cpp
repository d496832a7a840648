#include "binding.hpp"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <set>
#include <sstream>

#include "core/machine.hpp"
#include "core/rank_set.hpp"
#include "core/text.hpp"
#include "meshard/group.hpp"

namespace meshard::bench {
namespace {

/// The number of NUMA nodes, and then the cores.
std::string own_binding() {
  std::set<int> cores;
  std::set<std::string> numa_nodes;
  for (const int cpu : detail::allowed_cpus()) {
    const std::string folder = fmt::format("/sys/devices/system/cpu/cpu{}", cpu);
    int first = 0;
    const bool is_known =
        !(std::ifstream(folder + "/topology/thread_siblings_list") >> first).fail();
    cores.insert(is_known ? first : cpu);
    std::error_code ignored;
    for (const auto& entry : std::filesystem::directory_iterator(folder, ignored)) {
      const std::string name = entry.path().filename();
      if (name.starts_with("node")) numa_nodes.insert(name);
    }
  }
  return fmt::format("{} {}", numa_nodes.size(), detail::join(cores, " "));
}

/// The first ranks of a host that outnumber the cores to which they are confined.
std::optional<std::string> find_crowd(const std::vector<Binding>& by_rank,
                                      const std::vector<int>& ranks) {
  for (const int rank : ranks) {
    const std::vector<int>& cores = by_rank[rank].cores;
    std::vector<int> crowd;
    std::ranges::copy_if(ranks, std::back_inserter(crowd), [&](int other) {
      return std::ranges::includes(cores, by_rank[other].cores);
    });
    if (crowd.size() <= cores.size()) continue;
    return fmt::format("{} share {}", detail::describe_ranks(crowd),
                       detail::counted(cores.size(), "core"));
  }
  return std::nullopt;
}

std::optional<std::string> find_wanderers(const std::vector<Binding>& by_rank,
                                          const std::vector<int>& ranks) {
  std::vector<int> wanderers;
  std::ranges::copy_if(ranks, std::back_inserter(wanderers),
                       [&](int rank) { return by_rank[rank].numa_nodes > 1; });
  // A rank that has its host to itself is meant to use all of it.
  if (wanderers.empty() || ranks.size() == 1) return std::nullopt;
  return detail::describe_ranks(wanderers) + " may move between NUMA nodes";
}

}  // namespace

std::vector<std::string> gather_texts(const Group& world, const std::string& text) {
  std::size_t width = text.size() + 1;
  world.all_reduce({&width, 1}, {&width, 1}, {Op::max});
  std::vector<std::uint8_t> own(text.begin(), text.end());
  own.resize(width);
  std::vector<std::uint8_t> all(world.rank() == 0 ? width * world.size() : 0);
  world.gather(own, all, 0);
  std::vector<std::string> texts;
  for (std::size_t at = 0; at < all.size(); at += width) {
    texts.emplace_back(reinterpret_cast<const char*>(&all[at]));
  }
  return texts;
}

std::vector<Binding> gather_bindings(const Context& context,
                                     const std::vector<std::string>& hosts) {
  std::vector<Binding> bindings;
  for (const std::string& text : gather_texts(context.world(), own_binding())) {
    Binding& binding = bindings.emplace_back(Binding{.host = hosts[bindings.size()], .cores = {}});
    std::istringstream numbers(text);
    numbers >> binding.numa_nodes;
    for (int core = 0; numbers >> core;) binding.cores.push_back(core);
  }
  return bindings;
}

std::vector<std::string> binding_warnings(const std::vector<Binding>& by_rank) {
  std::map<std::string, std::vector<int>> ranks_by_host;
  for (int rank = 0; rank < std::ssize(by_rank); ++rank) {
    ranks_by_host[by_rank[rank].host].push_back(rank);
  }
  std::vector<std::string> warnings;
  const auto look_for = [&](const auto& find, std::string_view advice) {
    std::vector<std::string> found;
    for (const auto& [host, ranks] : ranks_by_host) {
      if (const auto fault = find(by_rank, ranks)) {
        found.push_back(fmt::format("on host {}, {}", host, *fault));
      }
    }
    if (found.empty()) return;
    const std::string others =
        found.size() > 1 ? ", and likewise on " + detail::counted(found.size() - 1, "other host")
                         : "";
    warnings.push_back(fmt::format("{}{}; {}", found.front(), others, advice));
  };
  look_for(find_crowd, "start fewer ranks there, or give each a core with --bind-to core");
  look_for(find_wanderers, "keep each near its memory with --bind-to numa or --bind-to core");
  return warnings;
}

}  // namespace meshard::bench
