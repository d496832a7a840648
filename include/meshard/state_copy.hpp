#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "meshard/load.hpp"
#include "meshard/state_dict.hpp"

// A state dict's values in host memory. All calls are collective over its group.

namespace meshard {

/// A tensor, or extra state as u8.
struct StateValue {
  Shape shape;  ///< Of the whole tensor.
  DType dtype = DType::f32;
  Bytes bytes;               ///< Box after box, each row-major.
  std::vector<Box> boxes{};  ///< What a shard holds. Unused for a whole tensor.
  /// Of per-rank extra state, which lies rank after rank: each one's bytes, or -1 for none.
  std::vector<std::int64_t> rank_sizes{};

  [[nodiscard]] View view() & { return {bytes.data(), bytes.size() / size_of(dtype), dtype}; }
  [[nodiscard]] ConstView view() const& {
    return {bytes.data(), bytes.size() / size_of(dtype), dtype};
  }
  void view() const&& = delete;
};

/// By section, and then by name.
using StateCopy = std::map<std::string, std::map<std::string, StateValue>>;

/// This rank's shards, and the way back, which needs the same names and boxes.
[[nodiscard]] MESHARD_API StateCopy get_shards(const StateDict& state);
MESHARD_API void set_shards(const StateDict& state, const StateCopy& shards);

/// All ranks' tensors, whole, on the root of the group; a tied one under each of its names.
/// The other ranks get nothing.
[[nodiscard]] MESHARD_API StateCopy get_whole(const StateDict& state, int root,
                                              Replicas replicas = Replicas::compare);

/// Loads from the root's copy, as from files.
MESHARD_API LoadReport set_whole(const StateDict& state, const StateCopy& whole, int root,
                                 const LoadOptions& options = {});

}  // namespace meshard
