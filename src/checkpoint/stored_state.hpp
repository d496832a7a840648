#pragma once

#include "checkpoint/inventory.hpp"
#include "checkpoint/mappings/mapped_tensor.hpp"
#include "meshard/save.hpp"

namespace meshard::detail {

/// A state as a save's files will hold it: with its mappings undone, and its sections narrowed.
/// It refers to the inventory, and copies no tensor.
class StoredState {
 public:
  /// Collective, once the ranks have agreed on the options. `sections` are the state's.
  StoredState(const Group& group, const Inventory& inventory, std::span<const std::string> sections,
              const SaveOptions& options);

  /// The same on all ranks, by section and name.
  [[nodiscard]] const std::vector<Item>& items() const {
    return items_ ? *items_ : inventory_.items;
  }

  /// This rank's. A shard's `array` is an index into items().
  [[nodiscard]] std::vector<LocalShard> shards() const;

  /// The dtype of each section in which a tensor has been narrowed.
  [[nodiscard]] const std::map<std::string, DType>& narrowed() const { return narrowed_; }

 private:
  [[nodiscard]] std::size_t index_of(const Item& stored) const;
  void add_shards(const MappedTensor& tensor, std::vector<LocalShard>& shards) const;

  const Inventory& inventory_;
  MappingRules rules_;
  MappedState mapped_;
  std::optional<std::vector<Item>> items_;  ///< Nothing if they are the inventory's.
  std::map<std::string, DType> narrowed_;
};

}  // namespace meshard::detail
