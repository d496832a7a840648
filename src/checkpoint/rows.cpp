#include "checkpoint/rows.hpp"

#include <algorithm>

#include "checkpoint/metadata_exchange.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace meshard::detail {
namespace {

/// What the ranks that have one array say about it, in the order of those ranks.
struct RowHolders {
  std::vector<int> ranks;
  std::vector<std::int64_t> counts;
};

/// Collective. Takes a count for each of this rank's arrays, by the array's number. Returns all
/// ranks' counts on rank 0, and nothing elsewhere.
std::map<std::size_t, RowHolders> gather_row_counts(
    const Group& group, const std::map<std::size_t, std::int64_t>& own) {
  ByteWriter out;
  for (const auto& [array, count] : own) out.put(array).number(count);
  std::map<std::size_t, RowHolders> all;
  for (const auto& [rank, text] : all_to_all_metadata(group, {{0, out.bytes}})) {
    for (ByteReader in(text); !in.at_end();) {
      RowHolders& holders = all[in.number()];
      holders.ranks.push_back(rank);
      holders.counts.push_back(in.number());
    }
  }
  return all;
}

/// Collective. Takes rank 0's ranges for each array's holders, and returns this rank's in the order
/// of the arrays.
template <class RangesOf>
std::vector<FlatRange> scatter_row_ranges(const Group& group,
                                          const std::map<std::size_t, RowHolders>& all,
                                          const RangesOf& ranges_of) {
  MetadataByRank answers;
  for (const auto& [array, holders] : all) {
    const std::vector<FlatRange> ranges = ranges_of(array, holders);
    for (std::size_t index = 0; index < ranges.size(); ++index)
      answers[holders.ranks[index]] += ByteWriter().put(ranges[index]).bytes;
  }
  answers = all_to_all_metadata(group, answers);
  std::vector<FlatRange> own;
  for (ByteReader in(answers[0]); !in.at_end();) in.get(own.emplace_back());
  return own;
}

/// The sum stops growing beyond what any shape allows, so that it cannot overflow.
std::vector<FlatRange> end_to_end(const std::vector<std::int64_t>& counts) {
  std::vector<FlatRange> ranges;
  std::int64_t begin = 0;
  for (const std::int64_t count : counts) {
    ranges.push_back({begin, count});
    begin = std::min(begin + count, INT64_MAX / 2);
  }
  return ranges;
}

Box box_of_rows(const Contents::RowArray& array, FlatRange range) {
  Box box = {Shape(array.rows.row_shape.size() + 1, 0), shape_of_rows(array, range.count)};
  box.offset[0] = range.begin;
  return box;
}

}  // namespace

Shape shape_of_rows(const Contents::RowArray& array, std::int64_t count) {
  Shape shape = array.rows.row_shape;
  shape.insert(shape.begin(), count);
  return shape;
}

bool has_rows_of(const Contents::RowArray& array, const Shape& shape) {
  return !shape.empty() && shape == shape_of_rows(array, shape[0]);
}

StateEntry present_rows(const Contents::RowArray& array, Environment& environment) {
  View data = array.rows.get();
  // An empty view has whatever dtype its maker had.
  if (data.count() == 0) data = {nullptr, 0, array.rows.dtype};
  const std::string role = fmt::format("memory of the rows \"{}\"", array.name);
  check_view(data, role);
  environment.check_place(data, role);
  if (data.dtype() != array.rows.dtype) {
    refuse("the rows \"{}\" were added as {}, but their memory is {}", array.name,
           name_of(array.rows.dtype), name_of(data.dtype()));
  }
  const std::size_t width = element_count(array.rows.row_shape);
  if (data.count() % width != 0) {
    refuse("\"{}\" has {}, which is no whole number of rows of {}", array.name,
           counted(data.count(), "element"), width);
  }
  const Box box = box_of_rows(array, {0, static_cast<std::int64_t>(data.count() / width)});
  return {array.name, box.shape, {box}, data};
}

void join_rows(const Group& group, Inventory& inventory) {
  if (std::ranges::none_of(inventory.items, &Item::is_rows)) return;
  std::map<std::size_t, std::int64_t> counts;
  for (const Inventory::Own& own : inventory.own) {
    if (own.rows != nullptr) counts[own.item] = own.entry.shape[0];
  }
  std::vector<std::uint64_t> totals(inventory.items.size());
  const std::vector ranges = scatter_row_ranges(
      group, gather_row_counts(group, counts), [&](std::size_t item, const RowHolders& holders) {
        inventory.items[item].row_counts = holders.counts;
        std::vector all = end_to_end(holders.counts);
        totals[item] = all.back().begin + all.back().count;
        return all;
      });
  totals = Access::state(group).bootstrap().all_reduce_max("counting rows", totals);
  for (std::size_t number = 0; number < totals.size(); ++number) {
    Item& item = inventory.items[number];
    if (item.is_rows) item.shape[0] = static_cast<std::int64_t>(totals[number]);
  }
  auto range = ranges.begin();
  for (Inventory::Own& own : inventory.own) {
    if (own.rows == nullptr) continue;
    own.entry.shape = inventory.items[own.item].shape;
    own.entry.boxes = {box_of_rows(*own.rows, *range++)};
  }
}

std::vector<FlatRange> shares_of(const StoredTensor& stored, std::size_t holders) {
  if (stored.row_counts && stored.row_counts->size() == holders)
    return end_to_end(*stored.row_counts);
  std::vector<FlatRange> shares(holders);
  for (std::int64_t holder = 0; holder < std::ssize(shares); ++holder)
    shares[holder] = even_part(stored.shape[0], std::ssize(shares), holder);
  return shares;
}

void assign_shares(const Group& group, std::span<StoredRows> all) {
  std::map<std::size_t, std::int64_t> held;
  for (std::size_t number = 0; number < all.size(); ++number) {
    if (all[number].array != nullptr) held[number] = 0;
  }
  const std::vector shares = scatter_row_ranges(
      group, gather_row_counts(group, held), [&](std::size_t number, const RowHolders& holders) {
        return shares_of(*all[number].stored, holders.ranks.size());
      });
  auto share = shares.begin();
  for (StoredRows& rows : all) {
    if (rows.array != nullptr) rows.share = *share++;
  }
}

void check_room(std::span<const StoredRows> all) {
  std::map<const void*, const StoredRows*> by_counter;
  for (const StoredRows& rows : all) {
    const Contents::RowArray* array = rows.array;
    if (array == nullptr) continue;
    if (array->rows.capacity && rows.share.count > *array->rows.capacity) {
      refuse("\"{}\" has room for {}, but this rank's share is {} of the {} that are stored",
             array->name, counted(*array->rows.capacity, "row"), rows.share.count,
             rows.stored->shape[0]);
    }
    if (array->counter == nullptr) continue;
    const StoredRows& first = *by_counter.try_emplace(array->counter, &rows).first->second;
    if (first.share.count != rows.share.count) {
      refuse(R"("{}" and "{}" share one count, but this rank would load {} and {} rows of them)",
             first.array->name, array->name, first.share.count, rows.share.count);
    }
  }
}

StateEntry entry_for(const StoredRows& rows) {
  const Box box = box_of_rows(*rows.array, rows.share);
  return {rows.array->name,
          rows.stored->shape,
          {box},
          View(nullptr, element_count(box.shape), rows.array->rows.dtype)};
}

View resize_rows(const Contents::RowArray& array, std::int64_t count, Environment& environment) {
  array.rows.resize(count);
  const StateEntry entry = present_rows(array, environment);
  if (entry.shape[0] != count) {
    refuse("\"{}\" was resized to {}, but then had {}", array.name, counted(count, "row"),
           entry.shape[0]);
  }
  return entry.data;
}

}  // namespace meshard::detail
