#pragma once

#include <meshard/meshard.hpp>

#include <optional>

#include "config.hpp"
#include "options.hpp"
#include "tokens.hpp"

namespace gpt2 {

/// Collective. The folder of the checkpoint that --resume names, if there is one. Of a series it is
/// the newest, which gives the run its config and flags even if its tensors turn out damaged.
std::optional<std::filesystem::path> find_checkpoint(const Options& options,
                                                     const meshard::Group& ranks);

/// The flags that it was trained with.
std::string read_saved_flags(const std::filesystem::path& checkpoint);

/// Saves and restores all that a run needs to go on. Its calls are collective.
class Checkpoints {
 public:
  struct Parts {
    meshard::Fsdp& model;
    meshard::AdamW& optimizer;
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

  /// Saves in the background, if --save-every says so.
  void after_step(int step);

  /// Returns the path of the last checkpoint, once that is safe.
  std::optional<std::filesystem::path> finish();

 private:
  const Options& options_;
  Tokens& tokens_;
  int step_ = 0;
  meshard::Bytes place_in_data_;  ///< As it was loaded.
  meshard::StateDict state_;
  meshard::SaveOptions save_options_;
  std::optional<meshard::Series> series_;
};

}  // namespace gpt2
