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

/// Adds what the entry holds of an array that lies at `corner` of its tensor and has that shape.
/// Without a corner, the array is the tensor. They refer to the entry's name.
void add_local_shards(const StateEntry& entry, std::size_t array, const Shape& shape,
                      const std::vector<std::int64_t>& corner, std::vector<LocalShard>& shards);

/// Moves a holding's elements, from the row-major index `first` on, to and from host memory.
/// Its calls block.
class Copier {
 public:
  explicit Copier(Environment& environment) : environment_(environment) {}

  /// In the holding's dtype.
  void read(const LocalShard& shard, std::int64_t first, View values);

  /// Refuses a finite value that the holding's dtype would make infinite.
  void write(const LocalShard& shard, std::int64_t first, ConstView values);

  void zero(const StateEntry& entry);

 private:
  /// GPU memory for as many elements as it can of those.
  View stage(ConstView like);

  Environment& environment_;
  std::shared_ptr<Allocation> stage_;
};

}  // namespace meshard::detail
