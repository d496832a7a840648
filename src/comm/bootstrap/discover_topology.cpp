#include "comm/bootstrap/discover_topology.hpp"

#include <sched.h>

#include <cstdlib>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/descriptors/hardware.hpp"
#include "core/cpu_quota.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// What a rank tells the first rank of its machine.
struct RankLimits {
  cpu_set_t allowed;
  CpuQuotas quotas;
};

/// What that rank tells all ranks of the machine about each.
struct RankOnMachine {
  RankHardware hardware;
  int cores = 0;  ///< Equal for all.
};

std::vector<RankOnMachine> describe_ranks_with(const std::vector<RankLimits>& limits,
                                               const std::vector<int>& pretend_topology) {
  const std::vector<Cpu> cpus =
      pretend_topology.empty() ? real_cpus() : pretended_cpus(pretend_topology);
  std::vector<std::vector<int>> allowed(limits.size());
  std::vector<CpuQuotas> quotas;
  // mpirun may bind each rank to one core, so the cores are those that any rank may use.
  std::set<int> used;
  for (std::size_t rank = 0; rank < limits.size(); ++rank) {
    allowed[rank] = cpus_in(limits[rank].allowed);
    used.insert(allowed[rank].begin(), allowed[rank].end());
    quotas.push_back(limits[rank].quotas);
  }
  int cores = cores_within(
      quotas, static_cast<int>(used.empty() ? std::thread::hardware_concurrency() : used.size()));
  if (!pretend_topology.empty() && !cpus.empty()) {
    cores = static_cast<int>(cpus.size());
    for (int rank = 0; rank < std::ssize(allowed); ++rank) allowed[rank] = {rank % cores};
  }
  std::vector<RankOnMachine> ranks;
  for (const RankHardware& each : locate_ranks(cpus, allowed)) ranks.push_back({each, cores});
  return ranks;
}

/// Collective over the machine. Returns an entry for each of its ranks.
std::vector<RankOnMachine> describe_machine(MPI_Comm machine, const ContextOptions& settings) {
  RankLimits own{.allowed = {}, .quotas = find_cpu_quotas()};
  sched_getaffinity(0, sizeof(own.allowed), &own.allowed);
  std::vector<RankLimits> limits(ranks_in(machine));
  check_mpi(
      MPI_Gather(&own, sizeof(own), MPI_BYTE, limits.data(), sizeof(own), MPI_BYTE, 0, machine),
      "MPI_Gather");
  std::vector<RankOnMachine> ranks(limits.size());
  if (rank_in(machine) == 0) ranks = describe_ranks_with(limits, settings.pretend_topology);
  check_mpi(MPI_Bcast(ranks.data(), static_cast<int>(ranks.size() * sizeof(RankOnMachine)),
                      MPI_BYTE, 0, machine),
            "MPI_Bcast");
  return ranks;
}

/// This rank's index among all ranks of the job on its machine, which selects its GPU. If two
/// contexts on parts of the job each counted from 0, they would pick the same GPUs. Only the
/// launcher's variables count the ranks outside this context.
int find_place(MPI_Comm context, MPI_Comm machine) {
  if (ranks_in(context) == ranks_in(MPI_COMM_WORLD)) return rank_in(machine);
  for (const char* name : {"OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID",
                           "MV2_COMM_WORLD_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID"}) {
    const char* value = std::getenv(name);
    if (const auto place = parse_number<int>(value != nullptr ? value : "")) return *place;
  }
  return rank_in(machine);
}

}  // namespace

Topology discover_topology(MPI_Comm comm, Bootstrap& everyone, const ContextOptions& settings) {
  const std::vector<int>& pretend_nodes = settings.pretend_nodes;
  constexpr std::string_view kWhat = "finding the nodes";
  Topology topology;
  topology.rank = rank_in(comm);

  everyone.guard(kWhat);
  MPI_Comm machine = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split_type(comm, MPI_COMM_TYPE_SHARED, rank_in(MPI_COMM_WORLD), MPI_INFO_NULL,
                                &machine),
            "MPI_Comm_split_type");
  std::vector<int> context_ranks(ranks_in(machine));
  check_mpi(MPI_Allgather(&topology.rank, 1, MPI_INT, context_ranks.data(), 1, MPI_INT, machine),
            "MPI_Allgather");
  topology.ranks_on_machine = ranks_in(machine);
  topology.rank_on_machine = find_place(comm, machine);
  const std::vector<RankOnMachine> on_machine = describe_machine(machine, settings);
  topology.cores_on_machine = on_machine[0].cores;
  topology.cache_bytes = on_machine[rank_in(machine)].hardware.cache_bytes;
  MPI_Comm_free(&machine);

  const std::vector<std::uint64_t> machines = everyone.all_gather(kWhat, context_ranks[0]);
  const std::vector<std::string> hosts =
      everyone.all_gather_texts(kWhat, context_ranks[0] == topology.rank ? host_name() : "");
  std::map<std::pair<std::uint64_t, int>, int> numbers;
  std::vector<int> sizes;
  for (std::size_t rank = 0; rank < machines.size(); ++rank) {
    const int label = pretend_nodes.empty() ? 0 : pretend_nodes[rank % pretend_nodes.size()];
    const auto [entry, is_new] =
        numbers.try_emplace({machines[rank], label}, static_cast<int>(sizes.size()));
    if (is_new) {
      sizes.push_back(0);
      topology.host_of_node.push_back(hosts[machines[rank]]);
    }
    topology.node_of.push_back(entry->second);
    topology.local_rank_of.push_back(sizes[entry->second]++);
  }
  topology.node_count = static_cast<int>(sizes.size());
  topology.local_size = sizes[topology.node_of[topology.rank]];
  topology.places.resize(topology.local_size);
  for (std::size_t index = 0; index < context_ranks.size(); ++index) {
    const int rank = context_ranks[index];
    if (topology.node_of[rank] == topology.node_of[topology.rank])
      topology.places[topology.local_rank_of[rank]] = on_machine[index].hardware.place;
  }

  topology.context_name = settings.name;
  const int world_rank = rank_in(MPI_COMM_WORLD);
  if (!everyone.all(kWhat,
                    world_rank == topology.rank && ranks_in(comm) == ranks_in(MPI_COMM_WORLD))) {
    for (const std::uint64_t each : everyone.all_gather(kWhat, world_rank))
      topology.world_rank_of.push_back(static_cast<int>(each));
  }
  return topology;
}

}  // namespace meshard::detail
