#include "comm/descriptors/hardware.hpp"

#include <hwloc.h>

#include <algorithm>
#include <memory>
#include <set>
#include <string>

#include "core/fail.hpp"

namespace meshard::detail {
namespace {

int index_of(hwloc_obj_t object) {
  return object != nullptr ? static_cast<int>(object->logical_index) : Place::kNone;
}

std::size_t bytes_of(hwloc_obj_t cache) { return cache != nullptr ? cache->attr->cache.size : 0; }

/// Memory hangs beside hwloc's tree of CPUs, so a domain is the nearest ancestor that has any.
hwloc_obj_t domain_of(hwloc_obj_t object) {
  while (object != nullptr && object->memory_arity == 0) object = object->parent;
  return object != nullptr ? object->memory_first_child : nullptr;
}

/// An empty description means the real machine. If hwloc cannot read it, the list is empty.
std::vector<Cpu> read_cpus(const std::string& description) {
  hwloc_topology_t machine = nullptr;
  if (hwloc_topology_init(&machine) != 0) return {};
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(machine,
                                                                          hwloc_topology_destroy);
  // Other ranks may be in other cgroups, and the application's thread must stay where it is.
  hwloc_topology_set_flags(
      machine, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (!description.empty()) hwloc_topology_set_synthetic(machine, description.c_str());
  if (hwloc_topology_load(machine) != 0) return {};

  std::vector<Cpu> cpus;
  for (hwloc_obj_t thread = hwloc_get_obj_by_type(machine, HWLOC_OBJ_PU, 0); thread != nullptr;
       thread = thread->next_cousin) {
    const auto above = [&](hwloc_obj_type_t type) {
      return hwloc_get_ancestor_obj_by_type(machine, type, thread);
    };
    cpus.resize(std::max<std::size_t>(cpus.size(), thread->os_index + 1));
    cpus[thread->os_index] = {.place = {.package = index_of(above(HWLOC_OBJ_PACKAGE)),
                                        .domain = index_of(domain_of(thread)),
                                        .cache = index_of(above(HWLOC_OBJ_L3CACHE))},
                              .own_cache_bytes = bytes_of(above(HWLOC_OBJ_L2CACHE)),
                              .shared_cache_bytes = bytes_of(above(HWLOC_OBJ_L3CACHE))};
  }
  return cpus;
}

/// Its shared cache is all those that the hardware threads have.
Cpu common_to(std::span<const Cpu> cpus, const std::vector<int>& numbers) {
  std::set<int> caches;
  const auto cpu = [&](int number) { return number < std::ssize(cpus) ? cpus[number] : Cpu(); };
  Cpu common = numbers.empty() ? Cpu() : cpu(numbers[0]);
  for (const int number : numbers) {
    caches.insert(cpu(number).place.cache);
    for (int Place::* const level : Place::kLevels) {
      if (cpu(number).place.*level != common.place.*level) common.place.*level = Place::kNone;
    }
  }
  common.shared_cache_bytes *= caches.size();
  return common;
}

}  // namespace

const std::vector<Cpu>& real_cpus() {
  static const std::vector<Cpu> cpus = read_cpus("");
  return cpus;
}

std::vector<Cpu> pretended_cpus(const std::vector<int>& shape) {
  return read_cpus(
      fmt::format("pack:{} group:{} [numa] l3:{}(size=33554432) l2:{}(size=1048576) core:1 pu:1",
                  shape.at(0), shape.at(1), shape.at(2), shape.at(3)));
}

std::vector<RankHardware> locate_ranks(std::span<const Cpu> cpus,
                                       const std::vector<std::vector<int>>& allowed) {
  std::vector<Cpu> common;
  common.reserve(allowed.size());
  for (const std::vector<int>& numbers : allowed) common.push_back(common_to(cpus, numbers));
  std::vector<RankHardware> ranks;
  for (const Cpu& own : common) {
    const auto sharers = std::ranges::count_if(common, [&](const Cpu& other) {
      return std::ranges::all_of(Place::kLevels, [&](int Place::* level) {
        return other.place.*level == own.place.*level;
      });
    });
    ranks.push_back({own.place, std::max(own.own_cache_bytes, own.shared_cache_bytes / sharers)});
  }
  return ranks;
}

}  // namespace meshard::detail
