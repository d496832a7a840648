#pragma once

#include <memory>
#include <vector>

#include "comm/api/communicator.hpp"
#include "kernels/box_copy.hpp"
#include "meshard/state_dict.hpp"

namespace meshard::detail {

/// A box of a stored array in this rank's memory. It is not empty.
struct LocalShard {
  std::size_t array = 0;
  Box box;
  View memory;                          ///< From the box's first element on.
  std::vector<std::int64_t> strides{};  ///< Empty if it is dense.
  std::string_view name{};

  [[nodiscard]] bool is_plain(DType stored) const {
    return strides.empty() && memory.device() == Device::host && memory.dtype() == stored;
  }
};

/// Appends the shards that the entry holds of a stored array. The array has that shape, and lies at
/// `corner` of the entry's tensor. With an empty corner, the array is the whole tensor. The shards
/// refer to the entry's name, which must outlive them.
void add_local_shards(const StateEntry& entry, std::size_t array, const Shape& shape,
                      const std::vector<std::int64_t>& corner, std::vector<LocalShard>& shards);

/// Copies a LocalShard's elements, from the row-major index `first` on, to and from host memory.
/// Its calls block.
class Copier {
 public:
  explicit Copier(Environment& environment) : environment_(environment) {}

  /// Refuses a finite value that would overflow the dtype of `values`.
  void read(const LocalShard& shard, std::int64_t first, View values);

  /// Refuses a finite value that would overflow the shard's dtype.
  void write(const LocalShard& shard, std::int64_t first, ConstView values);

  void zero(const StateEntry& entry);

 private:
  void read_without_cast(const LocalShard& shard, std::int64_t first, View values);

  /// GPU staging memory for the elements of `like`, or for as many of them as fit.
  View stage(ConstView like);

  Environment& environment_;
  std::shared_ptr<Allocation> stage_;
  Bytes before_cast_;
};

}  // namespace meshard::detail
