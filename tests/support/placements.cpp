#include <set>

#include "support/ranks.hpp"

namespace meshard::test {
namespace {

std::vector<Placement> gpu_placements() {
  const auto on = [](std::vector<int> nodes, std::size_t staging = kSmallStaging) {
    return ContextOptions{
        .timeout = kTimeout, .gpu_staging_bytes = staging, .pretend_nodes = std::move(nodes)};
  };
  return {{"OneNode", {.timeout = kTimeout}},
          {"LeastStaging", on({}, 0)},
          {"NoThread", {.timeout = kTimeout, .progress = ProgressMode::caller}},
          {"RoundRobinNodes", on({0, 1}, 8192)},
          {"PairedNodes", on({0, 0, 1, 1, 2, 2})},
          {"UnevenNodes", on({0, 0, 1, 2, 1, 0}, 16384)},
          {"NodePerRank", on({0, 1, 2, 3, 4, 5})}};
}

/// Small chunks take small inputs down the chunked paths. The algorithms for large nodes and for
/// many nodes are asked for by name, since few ranks would not choose them.
std::vector<Placement> host_placements() {
  return {
      {"OneNode", {.timeout = kTimeout}},
      {"SmallChunks", {.timeout = kTimeout, .chunk_bytes = 640}},
      {"NoThread", {.timeout = kTimeout, .progress = ProgressMode::caller, .chunk_bytes = 4096}},
      {"NoSingleCopy", {.timeout = kTimeout, .chunk_bytes = 64, .single_copy = false}},
      {"LargeNode",
       {.timeout = kTimeout, .chunk_bytes = 1024, .algorithms = "flag_tree,node_chain"}},
      {"PairedNodesWithoutSharedMemory",
       {.timeout = kTimeout,
        .chunk_bytes = 512,
        .shm_bytes = 0,
        .pretend_nodes = {0, 0, 1, 1, 2, 2},
        .network = Network::tcp}},
      {"UnevenNodesInSmallChunks",
       {.timeout = kTimeout,
        .chunk_bytes = 320,
        .pretend_nodes = {0, 1, 1, 1, 2, 0},
        .network = Network::tcp}},
      {"LargeNodes",
       {.timeout = kTimeout,
        .chunk_bytes = 1024,
        .pretend_nodes = {0, 0, 0, 1, 1, 1},
        .network = Network::fast,
        .algorithms = "flag_tree,bruck,pipeline"}},
      {"NoSharedMemory", {.timeout = kTimeout, .chunk_bytes = 2048, .shm_bytes = 0}},
      {"RoundRobinNodes",
       {.timeout = kTimeout,
        .chunk_bytes = 2048,
        .pretend_nodes = {0, 1},
        .network = Network::tcp}},
      {"UnevenNodes", {.timeout = kTimeout, .pretend_nodes = {0, 0, 1, 2, 1, 0}}},
      {"NodePerRank",
       {.timeout = kTimeout,
        .chunk_bytes = 1024,
        .pretend_nodes = {0, 1, 2, 3, 4, 5, 6},
        .network = Network::fast}},
  };
}

std::vector<Placement> all_placements() { return on_gpu() ? gpu_placements() : host_placements(); }

/// What decides the paths that calls take. One rank alone moves nothing, whatever the placement.
std::vector<int> paths_of(const ContextOptions& options) {
  std::vector<int> paths = {static_cast<int>(options.progress), options.shm_bytes == 0 ? 1 : 0};
  if (world_size() == 1) return paths;
  for (const bool differs : {options.chunk_bytes != ContextOptions().chunk_bytes,
                             !options.single_copy, options.gpu_staging_bytes == 0,
                             !options.algorithms.empty(), options.network == Network::tcp}) {
    paths.push_back(differs ? 1 : 0);
  }
  // Each list numbers its nodes in the order of their first ranks, so equal splits are equal here.
  const std::vector<int>& nodes = options.pretend_nodes;
  for (int rank = 0; rank < world_size(); ++rank) {
    paths.push_back(nodes.empty() ? 0 : nodes[rank % nodes.size()]);
  }
  return paths;
}

}  // namespace

std::vector<Placement> placements() {
  std::vector<Placement> distinct;
  std::set<std::vector<int>> seen;
  for (const Placement& each : all_placements()) {
    if (seen.insert(paths_of(each.options)).second) distinct.push_back(each);
  }
  return distinct;
}

Placement placement_named(std::string_view name) {
  const std::vector<Placement> all = all_placements();
  return all.at(std::ranges::find(all, name, &Placement::name) - all.begin());
}

}  // namespace meshard::test
