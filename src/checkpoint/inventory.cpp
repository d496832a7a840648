#include "checkpoint/inventory.hpp"

#include <algorithm>

#include "checkpoint/metadata_exchange.hpp"
#include "checkpoint/rows.hpp"
#include "core/access.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

struct Found {
  Item item;
  Inventory::Own own;
};

auto key_of(const Item& item) { return std::tie(item.section, item.name); }

std::uint64_t print_of(ConstView data) {
  return checksum_of({static_cast<const char*>(data.data()), data.bytes()});
}

void check_memory(const StateEntry& entry) {
  std::size_t count = 0;
  for (const Box& box : entry.boxes) {
    if (!lies_inside(box, entry.shape)) {
      refuse("the state's \"{}\" has a box of [{}] at [{}], which is not inside its shape [{}]",
             entry.name, join(box.shape), join(box.offset), join(entry.shape));
    }
    count += element_count(box.shape);
  }
  if (entry.strides.empty()) {
    if (count == entry.data.count()) return;
    refuse("the state's \"{}\" has boxes of {} elements, but data of {}", entry.name, count,
           entry.data.count());
  }
  if (entry.boxes.size() != 1 || entry.strides.size() != entry.shape.size()) {
    refuse("the state's \"{}\" has strides, so it needs one box, and a stride for each dimension",
           entry.name);
  }
  if (count > 0 &&
      std::cmp_greater(reach_of(entry.boxes[0].shape, entry.strides), entry.data.count())) {
    refuse("the strides [{}] of the state's \"{}\" pass the end of its {} elements",
           join(entry.strides), entry.name, entry.data.count());
  }
}

Found found_tensor(Environment& environment, const std::string& section, StateEntry entry) {
  check_key(entry.name, /*is_extra=*/false);
  for (const std::string& alias : entry.aliases) check_key(alias, /*is_extra=*/false);
  const std::string role = fmt::format("data of \"{}\"", entry.name);
  check_view(entry.data, role);
  check_tensor_dtype(entry.data.dtype(), fmt::format("the {}", role));
  environment.check_place(entry.data, role);
  static_cast<void>(element_count(entry.shape));
  if (entry.shape.size() > kMostDimensions) {
    refuse("the state's \"{}\" has over {} dimensions", entry.name, kMostDimensions);
  }
  check_memory(entry);
  Item item{section,     entry.name,         Item::Kind::tensor,
            entry.shape, entry.data.dtype(), entry.aliases};
  item.is_trained = entry.is_trained;
  item.zero_if_absent = entry.zero_if_absent;
  return {std::move(item), {.entry = std::move(entry)}};
}

Found found_rows(Environment& environment, const Contents::RowArray& array, bool saves) {
  check_key(array.name, /*is_extra=*/false);
  Item item{array.section, array.name, Item::Kind::tensor, shape_of_rows(array, 0),
            array.rows.dtype};
  item.is_rows = true;
  // Before a load, the application's count need not mean anything.
  StateEntry entry = saves ? present_rows(array, environment) : StateEntry{array.name, {}, {}, {}};
  return {std::move(item), {.entry = std::move(entry), .rows = &array}};
}

Found found_extra(const Contents::Extra& extra, Bytes* bytes) {
  check_key(extra.name, /*is_extra=*/true);
  const bool per_rank = extra.functions.per_rank;
  Found found{
      {extra.section, extra.name, per_rank ? Item::Kind::rank_extra : Item::Kind::common_extra},
      {.entry = {extra.name, {}, {}, {}}, .extra = &extra.functions}};
  if (bytes == nullptr) return found;
  *bytes = extra.functions.get();
  const Shape shape = {std::ssize(*bytes)};
  found.own.entry = {extra.name, shape, {{{0}, shape}}, {bytes->data(), bytes->size(), DType::u8}};
  if (!per_rank) {
    found.item.shape = shape;
    found.item.print = print_of(found.own.entry.data);
  }
  return found;
}

std::vector<Found> find_own(const Contents& contents, bool saves, std::deque<Bytes>& extra_bytes) {
  Environment& environment = contents.ranks().environment();
  std::vector<Found> all;
  contents.for_each_owner([&](const std::string& section, Stateful& owner) {
    for (StateEntry& entry : owner.state_entries()) {
      all.push_back(found_tensor(environment, section, std::move(entry)));
    }
  });
  for (const auto& [section, name, kept, followed] : contents.tensors) {
    const DistTensor& tensor = followed != nullptr ? *followed : kept;
    all.push_back(found_tensor(environment, section, state_entry(name, tensor)));
  }
  for (const auto& [section, entry] : contents.smalls) {
    all.push_back(found_tensor(environment, section, entry));
    if (saves) all.back().item.print = print_of(entry.data);
  }
  for (const Contents::RowArray& array : contents.row_arrays) {
    all.push_back(found_rows(environment, array, saves));
  }
  for (const Contents::Extra& extra : contents.extras) {
    all.push_back(found_extra(extra, saves ? &extra_bytes.emplace_back() : nullptr));
  }
  const auto key = [](const Found& found) { return key_of(found.item); };
  std::ranges::sort(all, {}, key);
  if (const auto twice = std::ranges::adjacent_find(all, {}, key); twice != all.end()) {
    refuse(R"(the section "{}" has two entries "{}")", twice->item.section, twice->item.name);
  }
  return all;
}

void write_item(ByteWriter& metadata, const Item& item) {
  metadata.text(item.section)
      .text(item.name)
      .number(static_cast<int>(item.kind))
      .numbers(item.shape);
  metadata.number(static_cast<int>(item.dtype)).number(static_cast<std::int64_t>(item.print));
  metadata.number(item.is_trained ? 1 : 0).number(item.zero_if_absent ? 1 : 0);
  metadata.put(item.is_rows).number(std::ssize(item.aliases));
  for (const std::string& alias : item.aliases) metadata.text(alias);
}

Item read_item(ByteReader& metadata) {
  Item item{metadata.text(), metadata.text(), static_cast<Item::Kind>(metadata.number()),
            metadata.numbers(), static_cast<DType>(metadata.number())};
  item.print = metadata.number();
  item.is_trained = metadata.number() != 0;
  item.zero_if_absent = metadata.number() != 0;
  metadata.get(item.is_rows);
  item.aliases.resize(metadata.number());
  for (std::string& alias : item.aliases) alias = metadata.text();
  return item;
}

[[noreturn]] void refuse_difference(const Item& first, int first_rank, const Item& second,
                                    int second_rank) {
  const std::string start = fmt::format(R"(ranks {} and {} differ in "{}" of the section "{}")",
                                        first_rank, second_rank, first.name, first.section);
  if (first.kind != second.kind) fail(ErrorCode::mismatch, "{}: only one has it per rank", start);
  if (first.is_rows != second.is_rows)
    fail(ErrorCode::mismatch, "{}: only one has added it as rows", start);
  if (first.is_rows) {
    fail(ErrorCode::mismatch, "{}: one has rows of {} [{}], and the other of {} [{}]", start,
         name_of(first.dtype), join(std::span(first.shape).subspan(1)), name_of(second.dtype),
         join(std::span(second.shape).subspan(1)));
  }
  if (first.kind == Item::Kind::common_extra) {
    fail(ErrorCode::mismatch, "{}: they give different bytes; declare it per_rank to keep both",
         start);
  }
  if (first.shape == second.shape && first.dtype == second.dtype) {
    fail(ErrorCode::mismatch, "{}: they have different {}", start,
         first.print != second.print ? "values" : "aliases");
  }
  fail(ErrorCode::mismatch, "{}: one has {} [{}], and the other {} [{}]", start,
       name_of(first.dtype), join(first.shape), name_of(second.dtype), join(second.shape));
}

void merge(const MetadataByRank& by_rank, const std::vector<int>& context_ranks,
           Inventory& inventory) {
  struct Claim {
    Item item;
    int rank;
  };
  std::vector<Claim> all;
  for (const auto& [rank, text] : by_rank) {
    for (ByteReader metadata(text); !metadata.at_end();) {
      all.push_back({read_item(metadata), context_ranks[rank]});
    }
  }
  if (by_rank.size() > 1) {
    std::ranges::sort(all, {}, [](const Claim& claim) {
      return std::tie(claim.item.section, claim.item.name, claim.rank);
    });
  }
  std::vector<Item>& items = inventory.items;
  int first_rank = 0;
  for (auto& [item, rank] : all) {
    if (items.empty() || key_of(items.back()) != key_of(item)) {
      items.push_back(std::move(item));
      first_rank = rank;
      continue;
    }
    // Stages that share a weight need not agree on these.
    Item& first = items.back();
    item.is_trained = first.is_trained = first.is_trained || item.is_trained;
    item.zero_if_absent = first.zero_if_absent = first.zero_if_absent && item.zero_if_absent;
    if (first != item) refuse_difference(first, first_rank, item, rank);
  }
}

bool has_key(const std::vector<Item>& items, const std::string& section, const std::string& name) {
  return std::ranges::binary_search(items, std::tie(section, name), {}, key_of);
}

void check_second_names(const std::vector<Item>& items) {
  std::set<std::pair<std::string, std::string>> taken;
  for (const Item& item : items) {
    if (item.kind != Item::Kind::tensor && !taken.emplace("", item.name).second) {
      refuse("two sections have \"{}\"; give each owner a name of its own", item.name);
    }
    for (const std::string& alias : item.aliases) {
      if (has_key(items, item.section, alias) || !taken.emplace(item.section, alias).second) {
        refuse(R"(the section "{}" has two entries "{}")", item.section, alias);
      }
    }
  }
}

/// Lays the ranks' bytes of each per-rank state end to end.
void join_rank_extras(const Group& group, Inventory& inventory) {
  for (std::size_t number = 0; number < inventory.items.size(); ++number) {
    Item& item = inventory.items[number];
    if (item.kind != Item::Kind::rank_extra) continue;
    const auto own = std::ranges::lower_bound(inventory.own, number, {}, &Inventory::Own::item);
    const bool has_it = own != inventory.own.end() && own->item == number;
    const std::int64_t size = has_it ? own->entry.shape[0] : -1;
    const std::vector sizes =
        Access::state(group).bootstrap().all_gather("listing extra state", size);
    item.rank_sizes.assign(sizes.begin(), sizes.end());
    item.shape = {0};
    for (int rank = 0; rank < group.size(); ++rank) {
      if (has_it && rank == group.rank()) own->entry.boxes[0].offset = item.shape;
      item.shape[0] += std::max<std::int64_t>(item.rank_sizes[rank], 0);
    }
    if (has_it) own->entry.shape = item.shape;
  }
}

}  // namespace

void check_key(const std::string& name, bool is_extra) {
  if (name.empty() || name == "__metadata__" || !is_utf8(name)) {
    refuse("\"{}\" cannot be a name in a state: safetensors needs UTF-8, and not __metadata__",
           name);
  }
  if (name.ends_with(kExtraSuffix) != is_extra) {
    refuse("the tensor \"{}\" has a name that is kept for extra state", name);
  }
}

Inventory::Inventory(const Contents& contents, Purpose purpose) {
  std::vector<Found> found;
  ByteWriter metadata;
  contents.ranks().bootstrap().all_or_none("listing a state", [&] {
    found = find_own(contents, purpose == Purpose::save, extra_bytes);
    for (const Found& each : found) write_item(metadata, each.item);
  });
  merge(all_gather_distinct(contents.group, metadata.bytes), contents.group.ranks(), *this);
  check_second_names(items);
  std::size_t item = 0;
  for (Found& each : found) {
    while (key_of(items[item]) != key_of(each.item)) ++item;
    each.own.item = item;
    own.push_back(std::move(each.own));
  }
  if (purpose != Purpose::save) return;
  join_rank_extras(contents.group, *this);
  join_rows(contents.group, *this);
}

const Inventory::Own* Inventory::own_of(std::size_t item) const {
  const auto found = std::ranges::lower_bound(own, item, {}, &Own::item);
  return found != own.end() && found->item == item ? &*found : nullptr;
}

std::vector<LocalShard> Inventory::shards() const {
  std::vector<LocalShard> all;
  for (const Own& each : own) add_local_shards(each.entry, each.item, {}, {}, all);
  return all;
}

std::vector<std::string> all_sections(const Contents& contents) {
  std::set<std::string> names;
  for (const auto& [rank, metadata] :
       all_gather_distinct(contents.group, join(contents.sections, ","))) {
    for (const std::string_view name : split(metadata, ',')) names.emplace(name);
  }
  if (names.empty()) refuse("the state has no sections; add one first");
  return {names.begin(), names.end()};
}

}  // namespace meshard::detail
