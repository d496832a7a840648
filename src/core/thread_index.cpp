#include "core/thread_index.hpp"

#include <algorithm>
#include <mutex>
#include <vector>

namespace meshard::detail {
namespace {

struct TakenIndices {
  std::mutex mutex;
  std::vector<bool> taken;
};

// Never destroyed, because threads can end after the static objects have.
TakenIndices& taken_indices() {
  static auto* const indices = new TakenIndices();
  return *indices;
}

struct OwnIndex {
  OwnIndex() {
    TakenIndices& all = taken_indices();
    const std::lock_guard lock(all.mutex);
    value = std::find(all.taken.begin(), all.taken.end(), false) - all.taken.begin();
    all.taken.resize(std::max(all.taken.size(), value + 1));
    all.taken[value] = true;
  }
  OwnIndex(const OwnIndex&) = delete;
  OwnIndex& operator=(const OwnIndex&) = delete;
  ~OwnIndex() {
    TakenIndices& all = taken_indices();
    const std::lock_guard lock(all.mutex);
    all.taken[value] = false;
  }

  std::size_t value = 0;
};

}  // namespace

std::size_t thread_index() {
  // A plain copy is quicker to read, and stays valid in exit handlers, after `own` is destroyed.
  thread_local std::size_t index_plus_one = 0;
  if (index_plus_one == 0) {
    thread_local const OwnIndex own;
    index_plus_one = own.value + 1;
  }
  return index_plus_one - 1;
}

}  // namespace meshard::detail
