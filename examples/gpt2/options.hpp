#pragma once

#include <meshard/meshard.hpp>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

#include "batch.hpp"
#include "config.hpp"

namespace gpt2 {

enum class Decay : std::uint8_t { none, linear, cosine };

/// The command line.
struct Options {
  std::optional<std::filesystem::path> weights;
  std::optional<std::filesystem::path> tokens;
  std::optional<std::filesystem::path> text;
  std::optional<std::filesystem::path> save;
  std::optional<std::filesystem::path> resume;
  int save_every = 0;
  std::optional<int> keep;
  int steps = 0;
  std::optional<int> batch;
  std::optional<int> seq;
  double learning_rate = 0;
  double min_learning_rate = 0;
  int warmup = 0;
  Decay decay = Decay::none;
  bool uses_muon = false;
  double weight_decay = 0.1;
  double clip = 1.0;
  int microbatches = 1;
  std::vector<meshard::Axis> mesh;
  meshard::DType param_dtype = meshard::DType::f32;
  bool quantizes = false;
  bool reshards_within_node = false;
  bool offloads = false;

  /// As --param-dtype spells it.
  [[nodiscard]] std::string_view precision() const {
    return quantizes ? "fp8" : meshard::name_of(param_dtype);
  }
};

/// What --device asks for, which the context must know before the rest is read and checked.
meshard::Device device_in(int argc, char** argv);

/// Nothing if the user asked for help, which rank 0 has then printed.
/// The command line overrides the `saved` flags.
std::optional<Options> parse_options(int argc, char** argv, const meshard::Context& context,
                                     const std::string& saved = {});

/// Those that a resumed run should keep, whatever its defaults would be.
std::string flags_to_save(const Options& options, BatchShape shape);

/// Fills in the batch's defaults, and checks it against the model and the mesh.
BatchShape choose_batch_shape(const Options& options, const Config& config,
                              const meshard::Mesh& mesh);

}  // namespace gpt2
