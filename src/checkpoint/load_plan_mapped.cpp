// The part of a LoadPlan that reads mapped tensors.

#include <algorithm>

#include "checkpoint/load_plan.hpp"
#include "checkpoint/mappings/advice.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

bool any_name_takes_part(const LoadOptions& options, const Item& item) {
  return takes_part(options, item.name) ||
         std::ranges::any_of(item.aliases,
                             [&](const std::string& alias) { return takes_part(options, alias); });
}

}  // namespace

void LoadPlan::add_mapped(const MappedTensor& tensor, const Inventory& inventory,
                          const LoadOptions& options) {
  std::vector<std::vector<Match>> matches;
  matches.reserve(tensor.stored.size());
  for (const Item& stored : tensor.stored) matches.push_back(claim(stored));
  const auto is_empty = [](const std::vector<Match>& list) { return list.empty(); };
  const bool is_absent = !matches.empty() && std::ranges::all_of(matches, is_empty);

  std::vector<std::vector<StateEntry>> tiles(matches.size());
  const Item* loaded = nullptr;
  for (const auto& [number, index] : tensor.members) {
    const Item& item = inventory.items[index];
    const Inventory::Own* own = inventory.own_of(index);
    if (is_absent && takes_part(options, item.name))
      add_unmatched(item, tensor.stored[0].name, own);
    if (is_absent || !any_name_takes_part(options, item)) continue;
    check_mapped(tensor, item, matches);
    description += fmt::format("{}: {} by its mapping\n", item.section, item.name);
    loaded = &item;
    if (own == nullptr) continue;
    for (PartTiling::Tile& tile : tensor.tiling.cut(own->entry, number))
      tiles[tile.stored].push_back(std::move(tile.entry));
    for (StateEntry& padding : tensor.tiling.padding_of(own->entry))
      zeroed.push_back(&paddings_.emplace_back(std::move(padding)));
  }
  if (loaded == nullptr) return;

  std::vector<Match> copies;
  for (std::size_t stored = 0; stored < matches.size(); ++stored) {
    description += fmt::format("from {}\n", matches[stored][0].name);
    if (tensor.tiling.is_shared_scalar) {
      copies.insert(copies.end(), matches[stored].begin(), matches[stored].end());
    } else {
      add_tensor(matches[stored], tiles[stored]);
    }
  }
  if (copies.empty()) return;
  add_tensor(copies, tiles[0],
             fmt::format("the state has one number \"{}\" for both; leave that parameter's "
                         "optimizer state out with "
                         "LoadOptions::filter",
                         loaded->name));
}

void LoadPlan::check_mapped(const MappedTensor& tensor, const Item& item,
                            std::span<const std::vector<Match>> matches) const {
  std::vector<Shape> found;
  for (std::size_t stored = 0; stored < matches.size(); ++stored) {
    // Even a load that is not strict must not leave a tensor half old and half new.
    if (matches[stored].empty()) {
      fail(
          ErrorCode::bad_file,
          "{} holds only some parts of the state's \"{}\" [{}], and lacks \"{}\"; correct the "
          "mapping's names or the tensor's shape, or leave the tensor out with LoadOptions::filter",
          source_.name, item.name, join(item.shape), tensor.stored[stored].name);
    }
    found.push_back(matches[stored][0].stored->shape);
  }
  for (std::size_t stored = 0; stored < matches.size(); ++stored) {
    const Shape& needed = tensor.stored[stored].shape;
    for (const auto& [name, each] : matches[stored]) {
      if (each->shape != needed) {
        fail(
            ErrorCode::bad_file,
            "{} holds \"{}\" with the shape [{}], but the mapping of the state's \"{}\" [{}] needs "
            "[{}]; {}",
            each->file, name, join(each->shape), item.name, join(item.shape), join(needed),
            advise_on_mapping(tensor.tiling, found));
      }
      check_castable_from(name, *each, item.dtype);
    }
  }
}

}  // namespace meshard::detail
