#pragma once

#include <meshard/meshard.hpp>

#include <optional>

#include "config.hpp"
#include "optimizers.hpp"
#include "options.hpp"
#include "tokens.hpp"

namespace gpt2 {

/// What a run must know of a checkpoint before it can build the model to load that into.
struct SavedRun {
  std::filesystem::path folder;
  std::string flags;
  Config config;
};

/// Collective. The checkpoint that --resume names, if there is one. Of a series it is the newest
/// that looks sound, whose tensors may still turn out damaged.
std::optional<SavedRun> find_saved_run(const Options& options, const meshard::Group& ranks);

/// Collective.
SavedRun read_saved_run(const std::filesystem::path& checkpoint, const meshard::Group& ranks);

/// Saves and restores all that a run needs to go on. Its calls are collective.
class Checkpoints {
 public:
  struct Parts {
    meshard::Fsdp& model;
    Optimizers& optimizers;
    meshard::LossScaler* scaler;
    Tokens& tokens;
  };

  /// `origin` is the folder that the model comes from. Its tokenizer is saved with each step.
  Checkpoints(const Options& options, const Config& config, BatchShape shape,
              const std::optional<std::filesystem::path>& origin, const Parts& parts,
              const meshard::Group& ranks);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints() = default;

  /// Loads what --resume names. Returns the checkpoint that it took, and the steps that are done.
  std::pair<std::filesystem::path, int> resume();

  /// Saves in the background, if --save-every says so. The last step is left to `finish`.
  void after_step(int step, bool is_last);

  /// Returns the path of the last checkpoint, once that is safe.
  std::optional<std::filesystem::path> finish();

 private:
  const Options& options_;
  Tokens& tokens_;
  int step_ = 0;
  int resumed_step_ = -1;         ///< If it came from the series that is saved to.
  meshard::Bytes place_in_data_;  ///< As it was loaded.
  meshard::StateDict state_;
  meshard::SaveOptions save_options_;
  std::optional<meshard::Series> series_;
};

}  // namespace gpt2
