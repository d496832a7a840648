#include "comm/descriptors/uneven_slices.hpp"

#include <vector>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// "12 elements", or "4 records of 3 elements".
std::string describe_length(std::size_t records, std::size_t record_size, DType dtype) {
  const std::string_view element = dtype == DType::bytes ? "byte" : "element";
  if (record_size == 1) return fmt::format("{} {}s", records, element);
  return fmt::format("{} of {}", counted(records, "record"), counted(record_size, element));
}

[[gnu::noinline]] void list_places(const Counts& counts, std::size_t record_size, ConstView whole,
                                   std::string_view role, std::size_t* places) {
  const std::span displacements = counts.displacements();
  if (displacements.size() != counts.size()) {
    refuse("the {} has {}, but the group has {} ranks", role,
           counted(displacements.size(), "displacement"), counts.size());
  }
  const std::size_t held = whole.count() / record_size;
  for (std::size_t member = 0; member < counts.size(); ++member) {
    // Programs leave any number there for a slice that is empty.
    const std::size_t place = counts[member] > 0 ? displacements[member] : 0;
    if (place > held || counts[member] > held - place) {
      refuse("slice {} of the {} has the displacement {} and the count {}, but the {} holds {}",
             member, role, static_cast<std::int64_t>(place), counts[member], role,
             describe_length(held, record_size, whole.dtype()));
    }
    places[member] = place * record_size;
  }
}

}  // namespace

void check_counts(const Counts& counts, std::string_view role, std::size_t size,
                  std::size_t record_size) {
  if (counts.size() != size) {
    refuse("the counts of the {} list {} slices, but the group has {} ranks", role, counts.size(),
           size);
  }
  std::size_t left = kMaxCount;
  for (std::size_t member = 0; member < size; ++member) {
    std::size_t count = 0;
    if (__builtin_mul_overflow(counts[member], record_size, &count) || count > left) {
      refuse("slice {} of the {} claims {} elements; was its count negative?", member, role,
             counts[member]);
    }
    left -= count;
  }
}

void list_slices(const Counts& counts, std::size_t record_size, ConstView whole,
                 std::string_view role, std::size_t* starts, std::size_t size) {
  if (record_size != 1 && (record_size == 0 || whole.count() % record_size != 0)) {
    refuse("the {} holds {} elements, which are no whole number of records of {}", role,
           whole.count(), static_cast<std::int64_t>(record_size));
  }
  check_counts(counts, role, size, record_size);
  starts[0] = 0;
  for (std::size_t member = 0; member < size; ++member)
    starts[member + 1] = starts[member] + (counts[member] * record_size);
  if (!counts.displacements().empty()) {
    list_places(counts, record_size, whole, role, starts + size + 1);
  } else if (starts[size] != whole.count()) {
    refuse("the {} holds {}, but its counts add up to {}", role,
           describe_length(whole.count() / record_size, record_size, whole.dtype()),
           starts[size] / record_size);
  }
}

void check_disjoint(const Slices& slices, std::size_t record_size, int size) {
  const auto end_of = [&](int member) { return slices.start(member) + slices.count(member); };
  std::size_t reached = 0;
  int ascending = 0;
  for (; ascending < size && (slices.count(ascending) == 0 || slices.start(ascending) >= reached);
       ++ascending) {
    reached = std::max(reached, end_of(ascending));
  }
  if (ascending == size) return;

  // Kept, so that only a thread's first such call allocates.
  thread_local std::vector<int> order;
  order.clear();
  for (int member = 0; member < size; ++member) {
    if (slices.count(member) > 0) order.push_back(member);
  }
  std::ranges::sort(order, {}, [&](int member) { return std::pair(slices.start(member), member); });
  const auto first = std::ranges::adjacent_find(
      order, [&](int lower, int higher) { return end_of(lower) > slices.start(higher); });
  if (first == order.end()) return;
  refuse(
      "slice {} of the output has the displacement {}, and so overlaps slice {}, which has the "
      "displacement {} and the count {}",
      first[1], slices.start(first[1]) / record_size, *first, slices.start(*first) / record_size,
      slices.count(*first) / record_size);
}

}  // namespace meshard::detail
