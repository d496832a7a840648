#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "meshard/load.hpp"
#include "meshard/state_dict.hpp"

namespace meshard {

namespace detail {
class BackgroundSave;
}  // namespace detail

/// Stores a section's floats in a narrower dtype, rounded to nearest even. A finite value that
/// would become infinite fails the save. Integers, complex numbers, floats that are no wider,
/// single numbers and the lists of add_values keep their dtype.
struct Narrowing {
  std::string section = "model";
  DType dtype = DType::bf16;  ///< bf16, f16 or f32.
  /// Names in the files that keep their dtype too. They may have placeholders, as in a Mapping.
  std::vector<std::string> except{};
};

struct SaveOptions {
  /// Further files for the same commit, such as config.json: names and contents. Rank 0's count.
  std::map<std::string, std::string> files{};

  /// A larger section becomes numbered files and an index. No tensor is divided.
  std::uint64_t file_bytes = std::uint64_t{5} << 30;

  /// What has one writer and one checksum: a multiple of 64, up to 64 MiB. With 0, it is the least
  /// multiple of the file system's block that has 2 MiB.
  std::size_t block_bytes = 0;

  bool show_progress = true;  ///< Of a long save, if rank 0 writes to a terminal.

  Replicas replicas = Replicas::compare;

  /// The same list as for a load. The files get the tensors that the mappings call `stored`.
  std::vector<Mapping> mappings{};

  /// At most one for each section. If it narrows a tensor of the section "model", the save also
  /// updates "dtype" and "torch_dtype" in a config.json among `files`.
  std::vector<Narrowing> narrow{};
};

/// Writes the state as a folder of safetensors files, which loads on any mesh: all of it, or
/// nothing. A checkpoint that is there stays loadable until the new one is whole. Any other folder
/// is refused, unless it is empty. All ranks must see the same file system.
///
/// Collective over the state's group, and blocking. All ranks throw the same error.
MESHARD_API void save(const StateDict& state, const std::filesystem::path& path,
                      const SaveOptions& options = {});

/// A save that goes on in the background. Dropping the handle does not stop it.
class MESHARD_API PendingSave {
 public:
  PendingSave() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }

  /// Collective. Returns once the checkpoint is committed, or throws why it is not.
  /// An empty handle has nothing to wait for.
  void wait() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::BackgroundSave> state_;
};

/// The same, but it returns once it has a copy of the state in host memory, which the StateDict
/// keeps for its next save. A thread then writes and commits that, without calling MPI.
/// The group's next save or load, or the context's end, waits for it and reports its failure.
/// If an exception or exit() ends the program, the save is finished first, within the timeout.
MESHARD_API PendingSave save_async(const StateDict& state, const std::filesystem::path& path,
                                   const SaveOptions& options = {});

struct SeriesOptions {
  /// After a save, it deletes all but this many sound steps. It deletes none by default, and none
  /// after a save of parameters that are not finite.
  std::optional<int> keep{};

  /// For every save and `resume`, so that the two cannot disagree. They follow a call's own.
  std::vector<Mapping> mappings{};

  /// Whether steps may be saved with SaveOptions::narrow, and resumed. A run that resumes from such
  /// a step continues from rounded values, so both are errors by default.
  bool allow_narrowing = false;
};

/// A folder of checkpoints named step-N. Its saves also clear what crashed ones have left.
/// A step is sound if it has all its files, undamaged, and its parameters are finite.
class MESHARD_API Series {
 public:
  explicit Series(std::filesystem::path folder, const SeriesOptions& options = {});

  [[nodiscard]] std::filesystem::path path_of(std::int64_t step) const;

  /// Collective. Loads the highest sound step, and returns its number, or nothing if the folder has
  /// no steps. It logs those that it passes over, and throws if there are steps but none is sound.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the state may hold the step's number too.
  std::optional<std::int64_t> resume(const StateDict& state, const LoadOptions& options = {},
                                     LoadReport* report = nullptr) const;

  /// Collective. The step that `resume` would try first. It reads no data, so it does not notice a
  /// changed byte.
  [[nodiscard]] std::optional<std::int64_t> newest(const Group& group) const;

  /// Steps above this one belong to a line of training that was given up. Both calls rename those
  /// to step-N.abandoned-ID, so that `resume` does not find them.
  void save(const StateDict& state, std::int64_t step, const SaveOptions& options = {}) const;
  // NOLINTNEXTLINE(modernize-use-nodiscard): the next save waits for it too.
  PendingSave save_async(const StateDict& state, std::int64_t step,
                         const SaveOptions& options = {}) const;

 private:
  std::filesystem::path folder_;
  SeriesOptions options_;
};

}  // namespace meshard
