#pragma once

#include <deque>
#include <vector>

#include "checkpoint/contents.hpp"
#include "checkpoint/files/file_plan.hpp"
#include "checkpoint/local_shard.hpp"

namespace meshard::detail {

/// The items that a state dict's ranks hold between them, and the entries that this rank holds.
struct Inventory {
  enum class Purpose : std::uint8_t { save, load };

  struct Own {
    std::size_t item = 0;
    StateEntry entry;  ///< For a load of extra state or rows, only its name.
    const ExtraState* extra = nullptr;
    const Contents::RowArray* rows = nullptr;
  };

  /// Collective. For a save, it takes the extra state's bytes, and treats them as tensors of u8.
  /// It also counts the ranks' rows then.
  Inventory(const Contents& contents, Purpose purpose);

  /// Null if this rank does not have the item.
  [[nodiscard]] const Own* own_of(std::size_t item) const;

  /// This rank's shards. A shard's `array` is an index into `items`.
  [[nodiscard]] std::vector<LocalShard> shards() const;

  std::vector<Item> items;  ///< The same on all ranks, by section and name.
  std::vector<Own> own;     ///< In that order.
  std::deque<Bytes> extra_bytes;
};

/// Refuses a name that a tensor, or else extra state, cannot have in a file.
void check_key(const std::string& name, bool is_extra);

/// Collective. The names of the sections that any rank has.
std::vector<std::string> all_sections(const Contents& contents);

}  // namespace meshard::detail
