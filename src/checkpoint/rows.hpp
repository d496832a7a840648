#pragma once

#include <span>

#include "checkpoint/files/safetensors.hpp"
#include "checkpoint/inventory.hpp"
#include "layout/boxes.hpp"

// Arrays of which each rank has any number of rows. Only rank 0 learns all ranks' counts. It tells
// each rank where its own rows lie, so the traffic grows with ranks x log(ranks).

namespace meshard::detail {

/// The shape of so many of the array's rows.
Shape shape_of_rows(const Contents::RowArray& array, std::int64_t count);

/// Whether a tensor of this shape consists of the array's rows.
bool has_rows_of(const Contents::RowArray& array, const Shape& shape);

/// The rows that this rank has now, as if they were the whole tensor.
StateEntry present_rows(const Contents::RowArray& array, Environment& environment);

/// Collective, for a save. Lays the ranks' rows end to end.
void join_rows(const Group& group, Inventory& inventory);

/// The rows that each of `holders` ranks loads: as many as it saved, if as many ranks saved them.
std::vector<FlatRange> shares_of(const StoredTensor& stored, std::size_t holders);

/// A stored tensor that a load reads as rows.
struct StoredRows {
  const StoredTensor* stored = nullptr;
  const Contents::RowArray* array = nullptr;  ///< Null if this rank does not have it.
  FlatRange share{};
};

/// Collective. Sets this rank's shares. All ranks must list the same tensors.
void assign_shares(const Group& group, std::span<StoredRows> all);

/// Refuses shares that do not fit their arrays. It changes nothing.
void check_room(std::span<const StoredRows> all);

/// The entry that a share is read into, without memory as yet.
StateEntry entry_for(const StoredRows& rows);

/// Resizes the array, and returns its memory.
View resize_rows(const Contents::RowArray& array, std::int64_t count, Environment& environment);

}  // namespace meshard::detail
