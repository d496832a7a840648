#include "checkpoint/mappings/advice.hpp"

#include <numeric>
#include <optional>
#include <utility>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

/// Values for a mapping's fields that would fit the files.
struct Correction {
  bool transposes = false;
  std::size_t dim = 0;
  std::vector<std::int64_t> sizes{};
  std::int64_t length = 0;
};

std::optional<Correction> try_join(const Shape& slice, std::span<const Shape> parts,
                                   bool transposes, std::size_t dim) {
  Correction correction = {transposes, dim};
  for (const Shape& stored : parts) {
    Shape shape = transposes ? transposed_shape(stored) : stored;
    if (shape.size() != slice.size()) return std::nullopt;
    correction.length += correction.sizes.emplace_back(std::exchange(shape[dim], slice[dim]));
    if (shape != slice || correction.length > slice[dim]) return std::nullopt;
  }
  return correction;
}

/// Prefers a join that needs no padding, and then the fields that the mapping has.
std::optional<Correction> find_correction(const PartTiling& tiling, std::span<const Shape> parts) {
  std::optional<Correction> padded;
  const std::size_t dims = tiling.slice.size();
  for (const bool transposes : {tiling.transposes, !tiling.transposes}) {
    for (std::size_t step = 0; step < dims; ++step) {
      std::optional found = try_join(tiling.slice, parts, transposes, (tiling.dim + step) % dims);
      if (found && found->length == tiling.slice[found->dim]) return found;
      if (!padded) padded = std::move(found);
    }
  }
  return padded;
}

/// As they would be written in an initializer.
std::string changed_fields(const PartTiling& tiling, const Correction& correction) {
  std::vector<std::string> fields;
  const bool pads = correction.length < tiling.slice[correction.dim];
  const bool has_padded = std::accumulate(tiling.sizes.begin(), tiling.sizes.end(),
                                          std::int64_t{0}) < tiling.slice[tiling.dim];
  if (correction.dim != tiling.dim) fields.push_back(fmt::format("dim = {}", correction.dim));
  if (correction.sizes.size() > 1 && correction.sizes != tiling.sizes)
    fields.push_back(fmt::format("sizes = {{{}}}", join(correction.sizes)));
  if (correction.transposes != tiling.transposes)
    fields.push_back(fmt::format("transpose = {}", correction.transposes));
  if (pads) fields.push_back(fmt::format("unpadded_size = {}", correction.length));
  if (has_padded && !pads) fields.emplace_back("no unpadded_size");
  return join(fields, " and ");
}

}  // namespace

std::string advise_on_mapping(const PartTiling& tiling, std::span<const Shape> found) {
  std::string fields;
  if (tiling.splits) {
    if (tiling.slice.size() >= 2 && transposed_shape(found[0]) == tiling.stored_shape(0))
      fields = fmt::format("transpose = {}", !tiling.transposes);
  } else if (const auto correction = find_correction(tiling, found.first(tiling.sizes.size()))) {
    fields = changed_fields(tiling, *correction);
  }
  return fields.empty() ? "give the state's tensor the size that the files have, or correct the "
                          "mapping's names"
                        : "the files would fit if the mapping had " + fields;
}

std::string advise_on_shape(const Shape& needed, const Shape& found) {
  if (needed.empty()) return {};
  const PartTiling plain = {.slice = needed, .sizes = {needed[0]}};
  const std::optional correction = find_correction(plain, {&found, 1});
  return correction
             ? "if that is intended, add a Mapping with " + changed_fields(plain, *correction)
             : "";
}

}  // namespace meshard::detail
