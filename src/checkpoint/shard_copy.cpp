#include "checkpoint/load.hpp"
#include "checkpoint/load_plan.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"
#include "meshard/state_copy.hpp"

namespace meshard {
namespace detail {
namespace {

/// Calls body(shard, first, count) for each LocalShard of the entry. `first` counts the elements of
/// the shards before it.
template <class Body>
void for_each_shard(const StateEntry& entry, const Body& body) {
  std::vector<LocalShard> shards;
  add_local_shards(entry, 0, {}, {}, shards);
  std::size_t before = 0;
  for (const LocalShard& shard : shards) {
    const std::size_t count = element_count(shard.box.shape);
    body(shard, std::exchange(before, before + count), count);
  }
}

void check_shard(const StateEntry& entry, const StateValue& value) {
  if (value.shape != entry.shape || value.boxes != entry.boxes ||
      value.bytes.size() != count_in(entry.boxes) * size_of(value.dtype)) {
    refuse(
        "the copy of \"{}\" has another shape, boxes or length than this rank's; to change the "
        "layout, use get_whole or a checkpoint",
        entry.name);
  }
  if (!castable(value.dtype, entry.data.dtype())) {
    refuse("the copy of \"{}\" is {}, which cannot be read as {}", entry.name, name_of(value.dtype),
           name_of(entry.data.dtype()));
  }
}

/// The rows that a copy holds of an array. `whole` stands for the copy's tensor.
StoredRows rows_in(const StateValue& value, const Contents::RowArray& array, StoredTensor& whole) {
  if (!has_rows_of(array, value.shape) || value.boxes.size() != 1 ||
      !lies_inside(value.boxes[0], value.shape)) {
    refuse("the copy of \"{}\" is not one box of rows of [{}]", array.name,
           join(array.rows.row_shape));
  }
  whole.shape = value.shape;
  return {&whole, &array, {value.boxes[0].offset[0], value.boxes[0].shape[0]}};
}

/// Also gives the entries of rows the boxes of their copies.
void check_shards(const Contents& contents, Inventory& inventory, const StateCopy& shards) {
  std::set<std::pair<std::string_view, std::string_view>> unclaimed;
  for (const auto& [section, values] : shards) {
    if (!contents.sections.contains(section)) continue;
    for (const auto& [name, value] : values) unclaimed.emplace(section, name);
  }
  LoadReport report;
  std::deque<StoredTensor> wholes;
  std::vector<StoredRows> rows;
  for (Inventory::Own& own : inventory.own) {
    const Item& item = inventory.items[own.item];
    if (unclaimed.erase({item.section, item.name}) == 0) {
      if (!item.zero_if_absent || !shards.contains(item.section))
        report.missing.push_back(item.name);
    } else if (own.extra == nullptr) {
      const StateValue& value = shards.at(item.section).at(item.name);
      if (own.rows != nullptr)
        own.entry = entry_for(rows.emplace_back(rows_in(value, *own.rows, wholes.emplace_back())));
      check_shard(own.entry, value);
    }
  }
  for (const auto& [section, name] : unclaimed) report.unexpected.emplace_back(name);
  check_complete(report, "the copy");
  check_room(rows);
}

}  // namespace
}  // namespace detail

StateCopy get_shards(const StateDict& state) {
  const detail::Contents& contents = detail::Access::state(state);
  const detail::Inventory inventory(contents, detail::Inventory::Purpose::save);
  detail::Copier copier(contents.ranks().environment());
  StateCopy copy;
  for (const std::string& section : contents.sections) copy.try_emplace(section);
  for (const detail::Inventory::Own& own : inventory.own) {
    const detail::Item& item = inventory.items[own.item];
    StateValue& value = copy[item.section][item.name] = {
        item.shape, item.dtype, Bytes(detail::count_in(own.entry.boxes) * size_of(item.dtype)),
        own.entry.boxes, item.rank_sizes};
    detail::for_each_shard(own.entry, [&](const auto& shard, std::size_t first, std::size_t count) {
      copier.read(shard, 0, value.view().slice(first, count));
    });
  }
  return copy;
}

void set_shards(const StateDict& state, const StateCopy& shards) {
  const detail::Contents& contents = detail::Access::state(state);
  detail::Bootstrap& setup = contents.ranks().bootstrap();
  std::unique_ptr<detail::Inventory> inventory;
  const auto check = [&] {
    detail::prepare_owners(contents, [&](const auto& section, const auto& name) {
      return shards.contains(section) && shards.at(section).contains(name);
    });
    inventory = std::make_unique<detail::Inventory>(contents, detail::Inventory::Purpose::load);
    setup.all_or_none("checking shards",
                      [&] { detail::check_shards(contents, *inventory, shards); });
  };
  const auto write = [&] {
    detail::Copier copier(contents.ranks().environment());
    for (detail::Inventory::Own& own : inventory->own) {
      const auto& section = shards.at(inventory->items[own.item].section);
      if (!section.contains(own.entry.name)) {
        copier.zero(own.entry);
        continue;
      }
      const StateValue& value = section.at(own.entry.name);
      if (own.rows != nullptr) {
        own.entry.data =
            detail::resize_rows(*own.rows, value.boxes[0].shape[0], contents.ranks().environment());
      }
      if (own.extra != nullptr) detail::hand_over(*own.extra, value.bytes, contents.group.rank());
      detail::for_each_shard(own.entry,
                             [&](const auto& shard, std::size_t first, std::size_t count) {
                               copier.write(shard, 0, value.view().slice(first, count));
                             });
    }
  };
  detail::overwrite(contents, check, [&] { setup.all_or_none("setting shards", write); });
}

}  // namespace meshard
