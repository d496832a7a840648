#include "comm/bootstrap/discover_topology.hpp"

#include <sched.h>

#include <cstdlib>
#include <map>
#include <thread>
#include <utility>

#include "comm/bootstrap/mpi_calls.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// The cores that any rank of the machine may use. mpirun may bind each rank to one core, so this
/// counts the union of the ranks' affinity masks.
int count_cores(MPI_Comm machine) {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  sched_getaffinity(0, sizeof(cores), &cores);
  check_mpi(MPI_Allreduce(MPI_IN_PLACE, &cores, sizeof(cores), MPI_BYTE, MPI_BOR, machine),
            "MPI_Allreduce");
  const int count = CPU_COUNT(&cores);
  return count > 0 ? count : static_cast<int>(std::thread::hardware_concurrency());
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
  int first_on_machine = topology.rank;
  check_mpi(MPI_Bcast(&first_on_machine, 1, MPI_INT, 0, machine), "MPI_Bcast");
  topology.ranks_on_machine = ranks_in(machine);
  topology.rank_on_machine = find_place(comm, machine);
  topology.cores_on_machine = count_cores(machine);
  MPI_Comm_free(&machine);

  const std::vector<std::uint64_t> machines = everyone.all_gather(kWhat, first_on_machine);
  const std::vector<std::string> hosts = everyone.all_gather_texts(kWhat, host_name());
  std::map<std::pair<std::uint64_t, int>, int> numbers;
  std::vector<int> sizes;
  for (std::size_t rank = 0; rank < machines.size(); ++rank) {
    const int label = pretend_nodes.empty() ? 0 : pretend_nodes[rank % pretend_nodes.size()];
    const auto [entry, is_new] =
        numbers.try_emplace({machines[rank], label}, static_cast<int>(sizes.size()));
    if (is_new) {
      sizes.push_back(0);
      topology.host_of_node.push_back(hosts[rank]);
    }
    topology.node_of.push_back(entry->second);
    topology.local_rank_of.push_back(sizes[entry->second]++);
  }
  topology.node_count = static_cast<int>(sizes.size());
  topology.local_size = sizes[topology.node_of[topology.rank]];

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
