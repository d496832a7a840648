#pragma once

#include <functional>
#include <map>

#include "checkpoint/files/file_plan.hpp"
#include "checkpoint/mappings/rules.hpp"
#include "checkpoint/mappings/tiling.hpp"

namespace meshard::detail {

/// One use of a mapping: a single tensor and its parts, such as one layer's q, k, v and qkv.
struct MappedTensor {
  /// Whether the members are an optimizer's state for the parts of a split. Parts can be frozen or
  /// unused one by one, and that must not cost a save. So where such state cannot be joined, the
  /// files hold it unmapped.
  [[nodiscard]] bool may_stay_unmapped() const {
    return match.rule->splits && !match.suffix.empty();
  }

  NameMatch match;
  /// Indices of the state's items, by their number in the tiling. Only a split has several.
  std::map<std::size_t, std::size_t> members{};
  PartTiling tiling{};
  std::vector<Item> stored{};  ///< What the files hold, in the tiling's order.
};

/// Works out the tiling from the shapes of the members. Refuses shapes that do not fit the mapping.
/// `slices` is only for a shared scalar, whose own shape does not tell.
PartTiling make_tiling(const MappedTensor& tensor, std::span<const Item> items,
                       std::int64_t slices);

/// Mappings, applied to the items of a whole state. All ranks work out the same.
struct MappedState {
  /// Local. Refers to the rules. `sections` are the state's.
  MappedState(const MappingRules& rules, std::span<const Item> items,
              std::span<const std::string> sections);

  /// Lets the members of the chosen tensors keep the state's names and shapes.
  void unmap(const std::function<bool(const MappedTensor&)>& is_chosen);

  std::vector<MappedTensor> tensors;
  std::vector<bool> is_mapped;  ///< By item.
};

}  // namespace meshard::detail
