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

/// Each dtype is f32, bf16 or f16, unless it says otherwise. What a parameter leaves open comes
/// from its unit, then from its model, and then from these defaults.
struct Precision {
  /// What passes read and gathers carry. As `stored`. With f8_e4m3, gathers quantize, and passes
  /// read the codes and Pass::scales.
  std::optional<DType> param{};

  /// What passes write and reductions carry. As `param`, or bf16 if that is f8_e4m3.
  std::optional<DType> grad{};

  /// Of the shards. f32. A frozen parameter may have any dtype, and is then gathered as it is.
  std::optional<DType> stored{};

  /// What gradients are reduced into, and travel in between replicas. f32.
  std::optional<DType> reduce{};

  /// Gathers carry e4m3 codes with a scale for each block, and passes read what those stand for in
  /// the `param` dtype. False.
  std::optional<bool> quantize{};
};

/// A Precision with nothing left open.
struct ResolvedPrecision {
  DType param = DType::f32;
  DType grad = DType::f32;
  DType stored = DType::f32;
  DType reduce = DType::f32;
  bool quantize = false;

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

  /// The ranks of each node keep one copy of a unit between them after forward, so that the gather
  /// for backward does not cross the network.
  bool reshard_within_node = false;

  /// On a GPU, keeps the shards, their gradients and the optimizers' state in host memory, where
  /// the host's kernels update them. It changes nothing on the host.
  bool offload = false;

  /// The elements that share a scale in a quantized gather: a power of two from 32 to 512.
  int block_size = 128;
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
  std::optional<bool> reshard_within_node{};    ///< By default the model's.

  /// Its passes stay open around those of other units, as a root module's do. It gets memory of its
  /// own for its values and gradients, and so leaves the others all slots.
  bool encloses = false;

  /// Units take turns in slots only with units of the same level. Where each layer's passes stay
  /// open around those of an inner unit, give the layers one level and the inner units another.
  int level = 0;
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
  std::size_t node_shards = 0;  ///< For FsdpOptions::reshard_within_node.
  /// For codes that are dequantized, and for copies from and to offloaded shards. On the host it is
  /// shared as `gathered` is.
  std::size_t staging = 0;
  /// With FsdpOptions::offload: `shards`, `shard_grads` and `norms`, which lie in host memory and
  /// are then 0 above.
  std::size_t offloaded = 0;

  /// On the model's device, and so without `offloaded`.
  [[nodiscard]] std::size_t total() const {
    return shards + shard_grads + gathered + pass_grads + local_grads + norms + node_shards +
           staging;
  }

  friend bool operator==(const FsdpMemory&, const FsdpMemory&) = default;
};

}  // namespace meshard
