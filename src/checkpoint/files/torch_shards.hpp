#pragma once

#include <span>

#include "checkpoint/files/safetensors.hpp"

// torch.distributed.checkpoint's safetensors: each file holds one rank's box of each tensor.

namespace meshard::detail {

bool is_torch_shard(std::string_view file_name);

/// Whole tensors, as far as their pieces reach. Throws unless those fill that shape exactly.
/// `origin` names the files in errors.
StoredTensors join_pieces(std::vector<StoredTensors> files, const std::string& origin);

}  // namespace meshard::detail
