#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "meshard/state_dict.hpp"

namespace meshard {

struct LoadOptions {
  /// Whether a name that only the files have, or only the state, is an error.
  bool strict = true;

  /// Turns a name in the files into a name in the state, or into nothing to skip that tensor.
  std::function<std::optional<std::string>(std::string_view)> rename{};
};

struct LoadReport {
  std::vector<std::string> missing;     ///< In the state only; these were left as they were.
  std::vector<std::string> unexpected;  ///< In the files only, under their names there.
  std::size_t bytes_read = 0;           ///< Of tensor data, by this rank.
};

/// Fills the state from safetensors files, casting between float dtypes as needed. Each rank reads
/// only its own boxes. `path` is a folder or, for one section, a safetensors file or an index.
///
/// Collective over the state's group, and blocking. All ranks throw the same error. Names, shapes,
/// dtypes and file sizes are checked before anything is written; a later error says so.
LoadReport load(const StateDict& state, const std::filesystem::path& path,
                const LoadOptions& options = {});

}  // namespace meshard
