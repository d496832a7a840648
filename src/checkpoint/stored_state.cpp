#include "checkpoint/stored_state.hpp"

#include <algorithm>
#include <array>
#include <set>

#include "checkpoint/narrowing.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kUndoing = "undoing a state's mappings";

auto stored_key_of(const Item& item) { return std::tie(item.section, item.name); }

/// A load can take some parts of a split, and cast each differently. A save cannot.
void check_parts_to_join(const MappedTensor& tensor, std::span<const Item> items) {
  if (!tensor.tiling.splits) return;
  const Item& stored = tensor.stored[0];
  const std::size_t parts = tensor.tiling.sizes.size();
  for (std::size_t number = 0; number < tensor.tiling.slices * parts; ++number) {
    const auto member = tensor.members.find(number);
    if (member == tensor.members.end()) {
      refuse(
          "\"{}\" cannot be saved, since the state lacks its part \"{}\"; add that tensor, or "
          "set Mapping::section to leave the section \"{}\" unmapped",
          stored.name,
          tensor.match.name_of_part(static_cast<std::int64_t>(number / parts), number % parts),
          stored.section);
    }
    if (const Item& item = items[member->second]; item.dtype != stored.dtype) {
      refuse(
          "\"{}\" cannot be saved, since its first part is {}, but \"{}\" is {}; give all parts "
          "one dtype",
          stored.name, name_of(stored.dtype), item.name, name_of(item.dtype));
    }
  }
}

/// Of each of the tensor's scalars that this rank holds.
std::vector<std::uint64_t> scalar_checksums(const MappedTensor& tensor, const Inventory& inventory,
                                            Copier& copier) {
  std::vector<LocalShard> shards;
  for (const auto& [number, item] : tensor.members) {
    if (const Inventory::Own* own = inventory.own_of(item))
      add_local_shards(own->entry, 0, {}, {}, shards);
  }
  std::vector<std::uint64_t> checksums;
  for (const LocalShard& shard : shards) {
    alignas(double) std::array<char, size_of(DType::c128)> bytes{};
    copier.read(shard, 0, {bytes.data(), 1, shard.memory.dtype()});
    checksums.push_back(checksum_of({bytes.data(), bytes.size()}));
  }
  return checksums;
}

/// Collective. Returns the splits whose parts have different values of their one stored scalar.
std::set<const MappedTensor*> find_unequal_scalars(const Group& group, const Inventory& inventory,
                                                   const MappedState& mapped) {
  std::vector<const MappedTensor*> shared;
  for (const MappedTensor& tensor : mapped.tensors) {
    if (tensor.tiling.is_shared_scalar && tensor.members.size() > 1) shared.push_back(&tensor);
  }
  if (shared.empty()) return {};
  Communicator& ranks = Access::state(group);
  std::vector<std::uint64_t> least(shared.size(), UINT64_MAX);
  std::vector<std::uint64_t> most(shared.size(), 0);
  ranks.bootstrap().all_or_none(kUndoing, [&] {
    Copier copier(ranks.environment());
    for (std::size_t index = 0; index < shared.size(); ++index) {
      for (const std::uint64_t checksum : scalar_checksums(*shared[index], inventory, copier)) {
        least[index] = std::min(least[index], checksum);
        most[index] = std::max(most[index], checksum);
      }
    }
  });
  least = ranks.bootstrap().all_reduce_min(kUndoing, least);
  most = ranks.bootstrap().all_reduce_max(kUndoing, most);
  std::set<const MappedTensor*> unequal;
  for (std::size_t index = 0; index < shared.size(); ++index) {
    if (least[index] < most[index]) unequal.insert(shared[index]);
  }
  return unequal;
}

/// Collective.
void unmap_what_cannot_be_joined(const Group& group, const Inventory& inventory,
                                 MappedState& mapped) {
  const std::set unequal = find_unequal_scalars(group, inventory, mapped);
  mapped.unmap([&](const MappedTensor& tensor) {
    const bool is_unequal = unequal.contains(&tensor);
    if (tensor.may_stay_unmapped())
      return is_unequal ||
             tensor.members.size() < tensor.tiling.slices * tensor.tiling.sizes.size();
    if (!is_unequal) return false;
    refuse(
        "\"{}\" is one number for the state's \"{}\" and the other parts of its mapping, but "
        "those differ; remove those names from the mapping",
        tensor.stored[0].name, inventory.items[tensor.members.begin()->second].name);
  });
}

}  // namespace

// The ranks have the same items and options, so all of them refuse a mapping or none does.
StoredState::StoredState(const Group& group, const Inventory& inventory,
                         std::span<const std::string> sections, const SaveOptions& options)
    : inventory_(inventory), rules_(options.mappings), mapped_(rules_, inventory.items, sections) {
  if (mapped_.tensors.empty() && options.narrow.empty()) return;
  unmap_what_cannot_be_joined(group, inventory, mapped_);
  std::vector<Item>& items = items_.emplace();
  for (std::size_t index = 0; index < inventory.items.size(); ++index) {
    if (!mapped_.is_mapped[index]) items.push_back(inventory.items[index]);
  }
  for (const MappedTensor& tensor : mapped_.tensors) {
    check_parts_to_join(tensor, inventory.items);
    items.insert(items.end(), tensor.stored.begin(), tensor.stored.end());
  }
  std::ranges::sort(items, {}, stored_key_of);
  narrowed_ = narrow_items(options.narrow, sections, items);
}

std::size_t StoredState::index_of(const Item& stored) const {
  return std::ranges::lower_bound(items(), stored_key_of(stored), {}, stored_key_of) -
         items().begin();
}

void StoredState::add_shards(const MappedTensor& tensor, std::vector<LocalShard>& shards) const {
  for (const auto& [number, item] : tensor.members) {
    const Inventory::Own* own = inventory_.own_of(item);
    // An IoPlan needs each rank to offer an element only once.
    if (own == nullptr || (tensor.tiling.is_shared_scalar && number > 0)) continue;
    const std::size_t before = shards.size();
    for (const PartTiling::Tile& tile : tensor.tiling.cut(own->entry, number))
      add_local_shards(tile.entry, index_of(tensor.stored[tile.stored]), {}, {}, shards);
    // The tiles, whose names the shards refer to, are gone.
    for (LocalShard& shard : std::span(shards).subspan(before)) shard.name = own->entry.name;
  }
}

std::vector<LocalShard> StoredState::shards() const {
  if (!items_) return inventory_.shards();
  std::vector<LocalShard> all;
  for (const Inventory::Own& own : inventory_.own) {
    if (!mapped_.is_mapped[own.item])
      add_local_shards(own.entry, index_of(inventory_.items[own.item]), {}, {}, all);
  }
  for (const MappedTensor& tensor : mapped_.tensors) add_shards(tensor, all);
  return all;
}

}  // namespace meshard::detail
