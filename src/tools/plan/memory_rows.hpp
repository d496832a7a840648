#pragma once

#include "fsdp/plan.hpp"
#include "tools/plan/pipeline_stages.hpp"
#include "tools/plan/request.hpp"

namespace meshard::tools {

/// One purpose of a rank's memory. The tables, the JSON, the total and the budget all follow from
/// a list of these.
struct MemoryRow {
  enum class Basis : std::uint8_t {
    build,  ///< Exact, and a part of FsdpMemory::total.
    at_most,
    estimate,
  };

  enum class Place : std::uint8_t {
    device,  ///< Where the model computes. The total and the budget count only this.
    host,    ///< Beside a GPU, for an offloaded model.
  };

  std::string name;
  std::string key;  ///< In the JSON.
  std::size_t bytes = 0;
  Basis basis = Basis::build;
  Place place = Place::device;
};

/// What --optimizer takes.
std::vector<std::string> optimizer_names();

std::vector<MemoryRow> memory_rows(const PlanRequest& request, const Stage& stage,
                                   const detail::ModelSpec& spec, const detail::Plan& plan);

std::size_t total_of(const std::vector<MemoryRow>& rows,
                     MemoryRow::Place place = MemoryRow::Place::device);

}  // namespace meshard::tools
