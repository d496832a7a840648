#include "tools/drawing.hpp"

#include <algorithm>
#include <array>
#include <map>

#include "core/rank_set.hpp"
#include "core/text.hpp"

namespace meshard::tools {
namespace {

constexpr std::size_t kWidestDrawing = 120;
constexpr std::size_t kMostRows = 32;

std::vector<std::size_t> widths_of(const Table& table) {
  std::vector<std::size_t> widths(table[0].size());
  for (const std::vector<std::string>& row : table) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      widths[column] = std::max(widths[column], row[column].size());
    }
  }
  return widths;
}

void end_line(std::string& text) {
  text.erase(text.find_last_not_of(' ') + 1);
  text += '\n';
}

/// The first row and column are labels, outside the frame.
std::string frame(const Table& table) {
  const std::vector<std::size_t> widths = widths_of(table);
  std::string rule(widths[0] + 1, ' ');
  for (std::size_t column = 1; column < widths.size(); ++column) {
    rule += fmt::format("+{:-<{}}", "", widths[column] + 2);
  }
  if (rule.size() >= kWidestDrawing) return "";
  std::string text;
  for (const std::vector<std::string>& row : table) {
    const char bar = &row == table.data() ? ' ' : '|';
    text += fmt::format("{:>{}} {}", row[0], widths[0], bar);
    for (std::size_t column = 1; column < row.size(); ++column) {
      text += fmt::format(" {:^{}} {}", row[column], widths[column], bar);
    }
    end_line(text);
    text += rule + "+\n";
  }
  return text;
}

/// Down and across: those that are cut come first.
std::vector<std::size_t> dimensions_to_draw(const detail::Distribution& tensor) {
  std::vector<std::size_t> dims;
  for (const bool cut : {true, false}) {
    for (std::size_t dim = 0; dim < tensor.shape().size() && dims.size() < 2; ++dim) {
      if (tensor.levels(dim).empty() != cut) dims.push_back(dim);
    }
  }
  std::ranges::sort(dims);
  return dims;
}

}  // namespace

std::string align(const Table& table) {
  const std::vector<std::size_t> widths = widths_of(table);
  std::string text;
  for (const std::vector<std::string>& row : table) {
    for (std::size_t column = 0; column < row.size(); ++column) {
      text += fmt::format("{:<{}}", row[column], widths[column] + 2);
    }
    end_line(text);
  }
  return text;
}

std::string name_some(const std::vector<int>& ranks) {
  constexpr std::size_t kLongest = 20;
  if (ranks.empty()) return "";
  std::string text = detail::describe_ranks(ranks);
  text.erase(0, text.find(' ') + 1);
  return text.size() <= kLongest ? text : text.substr(0, text.rfind(',', kLongest)) + ", ...";
}

std::string draw(const detail::Distribution& tensor) {
  if (element_count(tensor.shape()) == 0) return "It has no elements.\n";
  const std::vector<std::size_t> dims = dimensions_to_draw(tensor);
  // By where they begin, the labels of the rows and of the columns.
  std::array<std::map<std::int64_t, std::string>, 2> labels;
  std::map<std::array<std::int64_t, 2>, std::vector<int>> holders;
  for (const int rank : tensor.ranks()) {
    if (tensor.count_of(rank) == 0) continue;
    const Box box = tensor.box_of(rank);
    std::array<std::int64_t, 2> corner{};
    for (std::size_t side = 0; side < 2; ++side) {
      const bool is_drawn = side + dims.size() >= 2;
      const std::size_t dim = is_drawn ? dims[side + dims.size() - 2] : 0;
      corner[side] = is_drawn ? box.offset[dim] : 0;
      labels[side][corner[side]] =
          is_drawn ? fmt::format("{}:{}", corner[side], corner[side] + box.shape[dim]) : "";
    }
    holders[corner].push_back(rank);
  }

  Table table = {{""}};
  for (const auto& [left, label] : labels[1]) table[0].push_back(label);
  for (const auto& [top, label] : labels[0]) {
    std::vector<std::string>& row = table.emplace_back(1, label);
    for (const auto& [left, unused] : labels[1]) row.push_back(name_some(holders[{top, left}]));
  }
  std::string drawing = labels[0].size() <= kMostRows ? frame(table) : "";
  if (drawing.empty()) return "It has too many pieces to draw.\n";
  if (tensor.shape().size() <= 2) return drawing;
  return fmt::format("Dimension {} runs down, and {} across.\n{}", dims[0], dims[1], drawing);
}

}  // namespace meshard::tools
