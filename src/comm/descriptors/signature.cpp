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
  constexpr std::array<std::string_view, 16> kCollectives = {
      "all_reduce",    "reduce", "reduce_scatter", "reduce_scatter_v", "all_gather", "all_gather_v",
      "shared_gather", "gather", "broadcast",      "scatter",          "all_to_all", "all_to_all_v",
      "barrier",       "send",   "recv",           "exchange"};
  static_assert(kCollectives.size() == static_cast<std::size_t>(Collective::exchange) + 1);
  return kCollectives.at(static_cast<std::size_t>(collective));
}

std::string describe(const Signature& signature) {
  std::string text(name_of(signature.collective));
  if (signature.collective == Collective::barrier) return text;
  if (reduces(signature.collective))
    text += fmt::format(" ({})", name_of(static_cast<Op>(signature.reduction / 2)));
  text += " of ";
  if (signature.collective != Collective::all_to_all_v) text += fmt::format("{} ", signature.count);
  text += name_of(signature.input_dtype);
  if (signature.output_dtype != signature.input_dtype) {
    text += fmt::format(signature.collective == Collective::reduce ? fmt::runtime(" in {}")
                                                                   : fmt::runtime(" into {}"),
                        name_of(signature.output_dtype));
  }
  if (signature.reduction % 2 == 1) text += ", accumulating";
  if (signature.root != kNobody) text += fmt::format(", root {}", signature.root);
  return text;
}

}  // namespace meshard::detail
