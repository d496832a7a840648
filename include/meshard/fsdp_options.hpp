#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "meshard/dtype.hpp"
#include "meshard/reduction.hpp"
#include "meshard/stream.hpp"

namespace meshard {

/// The dtypes that passes see and that travel: f32, bf16 or f16. Shards are always f32.
struct Precision {
  DType param = DType::f32;
  std::optional<DType> grad{};  ///< By default the same as `param`.
};

struct FsdpOptions {
  /// The mesh axes to shard over; empty means all. Along other axes, models are independent.
  std::vector<std::string> shard{};

  Precision precision{};

  /// How many units ahead are gathered while a pass computes.
  int prefetch = 1;

  /// If false, each unit has memory of its own, and stays gathered from forward to backward.
  bool reshard_after_forward = true;

  /// On a GPU, the stream that passes compute on, and the model and its optimizer too. By default
  /// CUDA's legacy default stream. On the host, passes compute on the calling thread.
  Stream stream{};

  /// How GPUs add up the gradients.
  SumOrder order = SumOrder::automatic;
};

struct UnitOptions {
  /// What its parameters' names start with. By default the unit's name and a dot.
  std::optional<std::string> prefix{};
};

/// Bytes that build() allocates for one rank.
struct FsdpMemory {
  std::size_t shards = 0;
  std::size_t shard_grads = 0;
  std::size_t gathered = 0;  ///< On the host, the ranks of a node share this one.
  std::size_t pass_grads = 0;
};

}  // namespace meshard
