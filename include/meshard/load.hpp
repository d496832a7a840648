#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "meshard/mapping.hpp"
#include "meshard/state_dict.hpp"

namespace meshard {

struct LoadOptions {
  /// Whether a name that only the files have, or only the state, is an error.
  /// Sections that the state does not have are passed over in any case.
  bool strict = true;

  /// Turns a name in the files into a name in the state, or into nothing to skip it.
  std::function<std::optional<std::string>(std::string_view)> rename{};

  /// Which of the state's names, and of the renamed ones, take part. By default all.
  std::function<bool(std::string_view)> filter{};

  /// Reads the data twice, so that damage is found before the state is touched.
  /// Refuses files that have no checksums.
  bool verify_first = false;

  bool show_progress = true;  ///< Of a long load, if rank 0 writes to a terminal.

  /// Joins, splits, stacks, transposes or pads stored tensors. They apply after `rename`, and
  /// `filter` sees only the state's name of a mapped tensor.
  std::vector<Mapping> mappings{};

  /// Gives the owners their stored settings, such as an optimizer's options. Otherwise the owners
  /// keep their present settings, and the report lists those that differ.
  bool restore_settings = false;
};

/// A Setting whose value in a checkpoint is not the value that its owner has.
struct SettingDifference {
  std::string section;
  std::string name;
  double stored = 0;
  double present = 0;

  friend bool operator==(const SettingDifference&, const SettingDifference&) = default;
};

struct LoadReport {
  std::vector<std::string> missing;     ///< In the state only; these were left as they were.
  std::vector<std::string> unexpected;  ///< In the files only, under their names there.
  std::size_t bytes_read = 0;           ///< By this rank, without headers that it only parsed.
  /// Sorted, and the same on all ranks. Empty with LoadOptions::restore_settings.
  std::vector<SettingDifference> differing_settings{};
};

/// Fills the state on any mesh, casting between float dtypes as needed. `path` is a checkpoint, a
/// Hugging Face folder, one of PyTorch's sharded safetensors or, for one section, a file or index.
/// The array of a .npy file fills the only tensor that takes part, or else the one named after the
/// file: "u" for u.npy.
///
/// Collective over the state's group, and blocking. All ranks throw the same error, which says
/// whether the state was touched. Names, shapes, dtypes and file sizes are checked before it is.
/// A finite value that is too large for its target's dtype is an error.
MESHARD_API LoadReport load(const StateDict& state, const std::filesystem::path& path,
                            const LoadOptions& options = {});

/// A stored tensor. Extra state is listed too, as a vector of u8.
struct TensorInfo {
  std::string section;  ///< "model" for a single file.
  std::string name;
  Shape shape;
  std::optional<DType> dtype;  ///< What it loads as without a cast. Nothing if it cannot be loaded.
  /// Such as "f32", or the file's own name for a dtype that meshard lacks, such as "F8_E8M0".
  std::string dtype_name;
  bool is_alias = false;  ///< A second name of a tied tensor.
  /// How many rows this rank gets if all ranks of the group load the tensor through `add_rows`.
  /// Without a group, all of them.
  std::int64_t local_rows = 0;

  friend bool operator==(const TensorInfo&, const TensorInfo&) = default;
};

/// What any path that `load` takes holds, sorted by section and name. It reads only headers. Local.
[[nodiscard]] MESHARD_API std::vector<TensorInfo> list_tensors(const std::filesystem::path& path);

/// The same, but collective: only rank 0 opens files, and all ranks throw the same error.
[[nodiscard]] MESHARD_API std::vector<TensorInfo> list_tensors(const Group& group,
                                                               const std::filesystem::path& path);

/// Where to open the files that were saved with a checkpoint. That is `path`, unless a crash while
/// it was being replaced has left it aside, until the next save there. Local.
[[nodiscard]] MESHARD_API std::filesystem::path checkpoint_folder(
    const std::filesystem::path& path);

}  // namespace meshard
