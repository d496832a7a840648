#include "comm/descriptors/topology.hpp"

#include "core/printable.hpp"
#include "core/rank_set.hpp"

namespace meshard::detail {

std::string Topology::describe_self() const {
  return world_rank_of.empty() ? fmt::format("rank {}", rank)
                               : fmt::format("rank {} (world rank {})", rank, world_rank_of[rank]);
}

std::string Topology::context_suffix() const {
  if (world_rank_of.empty())
    return context_name.empty() ? "" : format_printable(" of context \"{}\"", context_name);
  const std::string ranks = describe_ranks(world_rank_of);
  return context_name.empty()
             ? " of the context on world " + ranks
             : format_printable(" of context \"{}\" (world {})", context_name, ranks);
}

}  // namespace meshard::detail
