#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>

#include "meshard/axis.hpp"
#include "meshard/dtype.hpp"
#include "meshard/layout.hpp"
#include "meshard/reduction.hpp"
#include "meshard/stream.hpp"

namespace meshard {

/// Each is f32, bf16 or f16. What a parameter leaves open comes from its unit, then from its model,
/// and then from these defaults.
struct Precision {
  std::optional<DType> param{};   ///< What passes read and gathers carry. As `stored`.
  std::optional<DType> grad{};    ///< What passes write and reductions carry. As `param`.
  std::optional<DType> stored{};  ///< Of the shards. f32.
  /// What gradients are reduced into, and travel in between replicas. f32.
  std::optional<DType> reduce{};
};

/// A Precision with nothing left open.
struct ResolvedPrecision {
  DType param = DType::f32;
  DType grad = DType::f32;
  DType stored = DType::f32;
  DType reduce = DType::f32;

  friend bool operator==(const ResolvedPrecision&, const ResolvedPrecision&) = default;
};

/// Every axis of the mesh needs a role. Ranks along `shard` and `replicate` work on different data,
/// and their gradients are averaged. Ranks along the other axes work on the same data.
struct FsdpOptions {
  /// By default all axes that have no other role.
  AxisNames shard{};

  /// Ranks along these keep the same shards.
  AxisNames replicate{};

  /// Needed only for an axis that no parameter names in its options.
  AxisNames tensor_parallel{};

  Precision precision{};

  /// How many units ahead are gathered while a pass computes. By default 1, or with a budget as
  /// many as it has room for.
  std::optional<int> prefetch{};

  /// The most bytes for FsdpMemory::total. It lowers `prefetch` as far as it must.
  std::optional<std::size_t> memory_budget{};

  /// If false, each unit has memory of its own, and stays gathered from forward to backward.
  bool reshard_after_forward = true;

  /// Makes room for GradSync::none: all gradients of a rank, unsharded and in f32.
  bool local_accumulation = false;

  /// On a GPU, the stream that passes compute on, and the model and its optimizer too. By default
  /// CUDA's legacy default stream. On the host, passes compute on the calling thread.
  Stream stream{};

  /// How GPUs add up the gradients.
  SumOrder order = SumOrder::automatic;
};

struct UnitOptions {
  /// What its parameters' names start with. By default the unit's name and a dot.
  std::optional<std::string> prefix{};

  /// By default the model's. A data axis that it leaves out replicates, unless it splits the
  /// parameter, as with experts.
  AxisNames shard{};

  /// If false, it shards over no axis at all.
  bool sharded = true;

  Precision precision{};
  std::optional<bool> reshard_after_forward{};  ///< By default the model's.
};

struct ParamOptions {
  /// The axes that cut each dimension, also in passes. By default none.
  Split split{};

  /// Tensor-parallel axes along which the parameter is whole, but each rank has only a term of its
  /// gradient. They are summed. Along any other, ranks must write the same gradient.
  AxisNames partial_grad{};

  Precision precision{};
  bool trainable = true;
};

/// How far a backward phase reduces its gradients. Only after `all` can they be used.
enum class GradSync : std::uint8_t {
  all,
  shards,  ///< Into the shards, but not between their replicas.
  none,    ///< They add up on each rank, in f32.
};

/// The bytes that a model has allocated, which are the same on each rank.
struct FsdpMemory {
  std::size_t shards = 0;
  std::size_t shard_grads = 0;
  std::size_t gathered = 0;  ///< On the host, the ranks of a shard group on one node share this.
  std::size_t pass_grads = 0;
  std::size_t local_grads = 0;  ///< For FsdpOptions::local_accumulation.
  std::size_t norms = 0;        ///< For measuring and checking the gradients.

  [[nodiscard]] std::size_t total() const {
    return shards + shard_grads + gathered + pass_grads + local_grads + norms;
  }

  friend bool operator==(const FsdpMemory&, const FsdpMemory&) = default;
};

}  // namespace meshard
