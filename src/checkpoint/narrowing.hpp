#pragma once

#include <map>
#include <span>

#include "checkpoint/files/file_plan.hpp"
#include "meshard/save.hpp"

namespace meshard::detail {

/// A line for each, for the ranks to compare.
std::string describe_narrowings(std::span<const Narrowing> narrowings);

/// Changes the dtypes of the items that a save will write. `sections` are the state's. Returns the
/// new dtype of each section in which an item has changed.
std::map<std::string, DType> narrow_items(std::span<const Narrowing> narrowings,
                                          std::span<const std::string> sections,
                                          std::span<Item> items);

/// The text of a config.json, in which each "dtype" or "torch_dtype" that names a float now names
/// this one. No other byte changes.
std::string with_config_dtype(std::string config, DType dtype);

}  // namespace meshard::detail
