#pragma once

#include <string>
#include <vector>

#include "meshard/context.hpp"

namespace meshard::bench {

/// Where a rank may run.
struct Binding {
  std::string host;
  std::vector<int> cores;  ///< Physical ones, each by its first hardware thread, in order.
  int numa_nodes = 1;      ///< That those lie in.
};

/// Collective. Rank 0 gets each rank's text, and the others nothing.
std::vector<std::string> gather_texts(const Group& world, const std::string& text);

/// Collective, and likewise.
std::vector<Binding> gather_bindings(const Context& context, const std::vector<std::string>& hosts);

/// A line for each kind of fault, which names the first host that has it.
std::vector<std::string> binding_warnings(const std::vector<Binding>& by_rank);

}  // namespace meshard::bench
