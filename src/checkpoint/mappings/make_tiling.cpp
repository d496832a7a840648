// From a mapping and the shapes of the state's tensors to a PartTiling.

#include <algorithm>
#include <numeric>

#include "checkpoint/mappings/mapped_tensor.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

template <class... Args>
[[noreturn]] void refuse_shape(const Item& item, fmt::format_string<Args...> text, Args&&... args) {
  throw Error(ErrorCode::invalid_argument,
              format_printable("the state's \"{}\" [{}] does not fit its mapping: ", item.name,
                               join(item.shape)) +
                  format_printable(text, std::forward<Args>(args)...));
}

/// The mapping's sizes in their lowest terms.
std::vector<std::int64_t> ratio_of(const MappingRule& rule) {
  std::vector ratio = rule.mapping.sizes;
  if (ratio.empty()) ratio.assign(rule.part_count(), 1);
  std::int64_t common = ratio[0];
  for (const std::int64_t size : ratio) common = std::gcd(common, size);
  for (std::int64_t& size : ratio) size /= common;
  return ratio;
}

std::size_t dim_of(const Mapping& mapping, const Item& item, const Shape& slice) {
  const std::int64_t dim = mapping.dim < 0 ? mapping.dim + std::ssize(slice) : mapping.dim;
  if (dim < 0 || dim >= std::ssize(slice)) {
    refuse_shape(item,
                 "dim is {}, but a part has {}; correct Mapping::dim, which does not count "
                 "the first dimension of a stack",
                 mapping.dim, counted(slice.size(), "dimension"));
  }
  return dim;
}

std::vector<std::int64_t> sizes_of_join(const MappingRule& rule, const Item& item,
                                        std::int64_t padded) {
  const std::int64_t length = rule.mapping.unpadded_size.value_or(padded);
  if (length > padded) {
    refuse_shape(item,
                 "its size of {} along dim {} is less than the unpadded_size {}; make the "
                 "tensor at least that long, or correct Mapping::dim",
                 padded, rule.mapping.dim, length);
  }
  std::vector sizes = ratio_of(rule);
  const std::int64_t units = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  if (length % units != 0) {
    refuse_shape(item,
                 "its size of {} along dim {} cannot be cut in the ratio {}; set "
                 "Mapping::sizes to the sizes of the stored tensors",
                 length, rule.mapping.dim, join(sizes, ":"));
  }
  for (std::int64_t& size : sizes) size *= length / units;
  return sizes;
}

/// Fills in the sizes of the parts that the state lacks, and checks those of the others.
void apply_ratio(const MappingRule& rule, const Item& first, std::size_t first_part,
                 std::vector<std::int64_t>& sizes) {
  const std::vector ratio = ratio_of(rule);
  const std::int64_t unit = sizes[first_part] / ratio[first_part];
  for (std::size_t part = 0; part < sizes.size(); ++part) {
    const bool overflows = unit > static_cast<std::int64_t>(kMaxCount) / ratio[part];
    if (!overflows && sizes[part] < 0) sizes[part] = unit * ratio[part];
    if (!overflows && sizes[part] == unit * ratio[part]) continue;
    refuse_shape(first,
                 "the parts' sizes along dim {} are not in the ratio {}; correct or remove "
                 "Mapping::sizes",
                 rule.mapping.dim, join(ratio, ":"));
  }
}

std::vector<std::int64_t> sizes_of_split(const MappedTensor& tensor, std::span<const Item> items,
                                         std::size_t dim) {
  const MappingRule& rule = *tensor.match.rule;
  const Item& first = items[tensor.members.begin()->second];
  std::vector<std::int64_t> sizes(rule.part_count(), -1);
  for (const auto& [number, index] : tensor.members) {
    const Item& item = items[index];
    std::int64_t& size = sizes[number % sizes.size()];
    if (size < 0 && item.shape.size() == first.shape.size()) size = item.shape[dim];
    Shape expected = first.shape;
    expected[dim] = size;
    if (item.shape == expected) continue;
    refuse_shape(item,
                 "it cannot be cut from the same stored tensor as \"{}\" [{}] along dim {}; "
                 "correct Mapping::dim, or the shapes",
                 first.name, join(first.shape), rule.mapping.dim);
  }
  if (!rule.mapping.sizes.empty())
    apply_ratio(rule, first, tensor.members.begin()->first % sizes.size(), sizes);
  if (const auto unknown = std::ranges::find(sizes, -1); unknown != sizes.end()) {
    refuse_shape(first,
                 "the state lacks the part \"{}\"; add that tensor, or set Mapping::sizes "
                 "to load only some parts, or set Mapping::section to leave this section unmapped",
                 tensor.match.name_of_part(tensor.match.slice, unknown - sizes.begin()));
  }
  return sizes;
}

void set_sizes(const MappedTensor& tensor, std::span<const Item> items, PartTiling& tiling) {
  const MappingRule& rule = *tensor.match.rule;
  const Item& first = items[tensor.members.begin()->second];
  tiling.dim = dim_of(rule.mapping, first, tiling.slice);
  std::int64_t& length = tiling.slice[tiling.dim];
  if (rule.splits) {
    tiling.sizes = sizes_of_split(tensor, items, tiling.dim);
    length = std::accumulate(tiling.sizes.begin(), tiling.sizes.end(), std::int64_t{0});
  } else {
    tiling.sizes = sizes_of_join(rule, first, length);
  }
  // Groups of one part, or of nothing, are the same as one group.
  tiling.groups = tiling.sizes.size() > 1 && length > 0 ? rule.mapping.groups : 1;
  for (const std::int64_t size : tiling.sizes) {
    if (size % tiling.groups == 0) continue;
    refuse_shape(first,
                 "parts of the sizes [{}] cannot be shared among {} groups; set "
                 "Mapping::groups to a divisor of every size",
                 join(tiling.sizes), tiling.groups);
  }
}

}  // namespace

PartTiling make_tiling(const MappedTensor& tensor, std::span<const Item> items,
                       std::int64_t slices) {
  const MappingRule& rule = *tensor.match.rule;
  const Item& first = items[tensor.members.begin()->second];
  PartTiling tiling = {
      .splits = rule.splits, .is_stacked = rule.is_stacked(), .slice = first.shape};
  tiling.sizes.assign(rule.part_count(), 1);
  if (rule.splits) {
    tiling.slices =
        static_cast<std::int64_t>(tensor.members.rbegin()->first / rule.part_count()) + 1;
  } else if (rule.is_stacked() && first.shape.empty()) {
    tiling.slices = slices;
  } else if (rule.is_stacked()) {
    tiling.slices = first.shape[0];
    tiling.slice.erase(tiling.slice.begin());
  }
  // The experts' own scalars make a stored vector, but their counts of steps make one count.
  const bool makes_a_vector = rule.splits && rule.is_stacked() && tensor.match.suffix.empty();
  tiling.is_shared_scalar = first.shape.empty() && !makes_a_vector;
  tiling.transposes = rule.mapping.transpose && tiling.slice.size() >= 2;
  const bool is_cut = rule.part_count() > 1 || rule.mapping.unpadded_size;
  if (!tiling.slice.empty() || (is_cut && !tiling.is_shared_scalar)) {
    set_sizes(tensor, items, tiling);
    return tiling;
  }
  for (const auto& [number, index] : tensor.members) {
    if (items[index].shape == first.shape) continue;
    refuse_shape(items[index],
                 "the part \"{}\" is a single number, so all parts must be; correct "
                 "the mapping's names",
                 first.name);
  }
  return tiling;
}

}  // namespace meshard::detail
