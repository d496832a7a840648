#pragma once

#include <deque>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/files/file_plan.hpp"
#include "checkpoint/local_shard.hpp"

namespace meshard::detail {

/// All that the ranks of a state dict hold between them, and this rank's share of it.
struct Inventory {
  enum class Purpose : std::uint8_t { save, load };

  struct Own {
    std::size_t item = 0;
    StateEntry entry;  ///< For a load of extra state, only its name.
    const ExtraState* extra = nullptr;
  };

  /// Collective. For a save, it takes the extra state's bytes, and treats them as tensors of u8.
  Inventory(const Contents& contents, Purpose purpose);

  /// Their arrays are the items.
  [[nodiscard]] std::vector<LocalShard> shards() const;

  std::vector<Item> items;  ///< The same on all ranks, by section and name.
  std::vector<Own> own;     ///< In that order.
  std::deque<Bytes> extra_bytes;
};

/// Collective. Those that any rank has.
std::vector<std::string> all_sections(const Contents& contents);

}  // namespace meshard::detail
