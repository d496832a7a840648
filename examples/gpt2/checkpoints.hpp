#pragma once

#include <meshard/meshard.hpp>

#include <optional>

#include "config.hpp"
#include "options.hpp"
#include "tokens.hpp"

namespace gpt2 {

/// Collective. The folder of the checkpoint that --resume names, if there is one.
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

  Checkpoints(const Options& options, const Config& config, BatchShape shape, const Parts& parts,
              const meshard::Group& ranks);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints() = default;

  /// Returns the steps that are done.
  int resume(const std::filesystem::path& checkpoint);

  /// Saves in the background, if --save-every says so.
  void after_step(int step);

  /// An exception would abandon a save that is still in the background.
  void wait() const { pending_.wait(); }

  /// Returns the path of the last checkpoint, once that is safe.
  std::optional<std::filesystem::path> finish();

 private:
  const Options& options_;
  int step_ = 0;
  meshard::StateDict state_;
  meshard::SaveOptions save_options_;
  std::optional<meshard::Series> series_;
  meshard::PendingSave pending_;
};

}  // namespace gpt2
