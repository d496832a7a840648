// Layouts as text.

#include "meshard/layout.hpp"

#include <array>

#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard {
namespace {

Cut parse_cut(std::string_view cut_text, std::string_view split_text) {
  const std::vector<std::string_view> parts = detail::split(cut_text, ':');
  Cut cut{std::string(parts[0])};
  bool is_readable = detail::is_identifier(cut.axis);
  cut.is_balanced = parts.size() == 2 && parts[1] == "balanced";
  for (std::size_t index = 1; index < parts.size() && !cut.is_balanced; ++index) {
    const std::optional point = detail::parse_number<std::int64_t>(parts[index]);
    is_readable = is_readable && point;
    cut.points.push_back(point.value_or(0));
  }
  if (!is_readable) {
    detail::refuse(R"(the split "{}" has the cut "{}"; write a dimension as "-", "dp", "tp+dp", )"
                   R"("dp:balanced", or with cut points as "dp:3:7")",
                   split_text, cut_text);
  }
  return cut;
}

std::string describe_cuts(const std::vector<Cut>& cuts) {
  std::vector<std::string> each;
  each.reserve(cuts.size());
  for (const Cut& cut : cuts) {
    each.push_back(cut.axis + (cut.points.empty() ? "" : ":") + detail::join(cut.points, ":") +
                   (cut.is_balanced ? ":balanced" : ""));
  }
  return cuts.empty() ? "-" : detail::join(each, "+");
}

std::string describe_role(const AxisRole& role) {
  if (const auto* shard = role.get_if<Shard>()) return fmt::format("Shard({})", shard->dim);
  const auto* partial = role.get_if<Partial>();
  return partial != nullptr ? fmt::format("Partial({})", name_of(partial->op)) : "Replicate";
}

}  // namespace

Split parse_split(std::string_view text) {
  Split split;
  if (text.empty()) return split;
  for (const std::string_view dimension : detail::split(text, ',')) {
    std::vector<Cut>& cuts = split.emplace_back();
    if (dimension == "-") continue;
    for (const std::string_view cut : detail::split(dimension, '+')) {
      cuts.push_back(parse_cut(cut, text));
    }
  }
  return split;
}

std::string to_string(const Layout& layout) {
  std::vector<std::string> entries;
  for (const std::vector<Cut>& cuts : layout.split()) entries.push_back(describe_cuts(cuts));
  for (const AxisRole& role : layout.roles()) entries.push_back(describe_role(role));
  std::string text = fmt::format("[{}]", detail::join(entries, ","));
  for (const PartialAxis& partial : layout.partial()) {
    text += fmt::format(" partial {}={}", partial.axis, name_of(partial.op));
  }
  return text;
}

std::string_view name_of(TransferKind move) noexcept {
  constexpr std::array<std::string_view, 7> kMoves = {
      "local",          "all_gather", "broadcast",          "all_reduce",
      "reduce_scatter", "exchange",   "reduce_and_exchange"};
  return move <= TransferKind::reduce_and_exchange ? kMoves[static_cast<std::size_t>(move)]
                                                   : "an unknown move";
}

}  // namespace meshard
