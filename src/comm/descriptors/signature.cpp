#include "comm/descriptors/signature.hpp"

#include <fmt/core.h>

#include <array>

#include "core/arithmetic.hpp"

namespace meshard::detail {

std::uint64_t Signature::hash(std::uint64_t before) const {
  const auto word = [](auto field) { return static_cast<std::uint64_t>(field); };
  for (const std::uint64_t field : {count, word(subject), word(root), word(collective),
                                    word(reduction), word(input_dtype), word(output_dtype)}) {
    before = mix(before, field);
  }
  return before;
}

std::string_view name_of(Collective collective) {
  constexpr std::array<std::string_view, 22> kCollectives = {"all_reduce",     "reduce",
                                                             "reduce_scatter", "reduce_scatter_v",
                                                             "scan",           "exclusive_scan",
                                                             "all_gather",     "all_gather_v",
                                                             "shared_gather",  "gather",
                                                             "broadcast",      "scatter",
                                                             "all_to_all",     "all_to_all_v",
                                                             "gather_v",       "scatter_v",
                                                             "barrier",        "send",
                                                             "recv",           "exchange",
                                                             "probe",          "neighbor_exchange"};
  static_assert(kCollectives.size() == static_cast<std::size_t>(Collective::neighbor_exchange) + 1);
  return kCollectives.at(static_cast<std::size_t>(collective));
}

std::string describe(const Signature& signature) {
  std::string text(name_of(signature.collective));
  if (signature.collective == Collective::barrier || signature.collective == Collective::probe)
    return text;
  if (signature.collective == Collective::neighbor_exchange)
    return text + (signature.reduction != 0 ? " that adds ghost cells into their owners"
                                            : " that fills ghost cells");
  const auto has = [&](std::uint8_t bit) { return (signature.reduction & bit) != 0; };
  const auto op = static_cast<Op>(signature.reduction & Signature::kOpBits);
  if (op == kMergeStatistics) return text + " of exact sums and extremes";
  if (reduces(signature.collective))
    text += fmt::format(" ({})", has(Signature::kIsCustom) ? "a custom op" : name_of(op));
  text += " of ";
  if (!has_pair_counts(signature.collective)) text += fmt::format("{} ", signature.count);
  text += name_of(signature.input_dtype);
  if (signature.output_dtype != signature.input_dtype) {
    text += fmt::format(signature.collective == Collective::reduce ? fmt::runtime(" in {}")
                                                                   : fmt::runtime(" into {}"),
                        name_of(signature.output_dtype));
  }
  if (has(Signature::kAccumulates)) text += ", accumulating";
  if (has(Signature::kHasFactor)) text += ", with a factor";
  if (has(Signature::kSwapsInPlace)) text += ", in place";
  if (!is_pairwise(signature.collective)) {
    if (signature.root != kNobody) text += fmt::format(", root {}", signature.root);
  } else if (signature.root > 0) {
    text += fmt::format(", tag {}", signature.root);
  }
  return text;
}

}  // namespace meshard::detail
