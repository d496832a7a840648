#pragma once

#include <string>
#include <vector>

#include "layout/distribution.hpp"

// Text for a terminal, in ASCII alone, so that it survives any locale and any job's log.

namespace meshard::tools {

using Table = std::vector<std::vector<std::string>>;

/// Rows of one length, in columns.
std::string align(const Table& table);

/// "0-2, 5", cut short where it gets long.
std::string name_some(const std::vector<int>& ranks);

/// The tensor as a grid of its pieces, each with the ranks that hold it.
std::string draw(const detail::Distribution& tensor);

}  // namespace meshard::tools
