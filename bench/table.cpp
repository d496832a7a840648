#include "table.hpp"

#include <fmt/core.h>

#include <cmath>

namespace meshard::bench {

void finish_table(const Context& context, Json report, const std::string& path) {
  report.update(describe_run(context));
  if (context.rank() != 0) return;
  print_run(report);
  const Json rows = report["results"];
  const auto width_of = [&](const std::string& name) {
    return rows[0][name].is_string() ? 26 : std::max<std::size_t>(name.size() + 2, 10);
  };
  for (const auto& column : rows[0].items())
    fmt::print("{:>{}}", column.key(), width_of(column.key()));
  for (const Json& row : rows) {
    fmt::print("\n");
    for (const auto& cell : row.items()) {
      const Json& value = cell.value();
      std::string text = value.is_string() ? value.get<std::string>() : value.dump();
      if (value.is_number_float()) text = fmt::format("{:.2f}", value.get<double>());
      fmt::print("{:>{}}", text, width_of(cell.key()));
    }
  }
  fmt::print("\n");
  for (const auto& column : rows[0].items()) {
    if (!column.key().starts_with("vs_")) continue;
    double logarithms = 0;
    double least = HUGE_VAL;
    for (const Json& row : rows) {
      logarithms += std::log(row[column.key()].get<double>());
      least = std::min(least, row[column.key()].get<double>());
    }
    const double mean = std::exp(logarithms / static_cast<double>(rows.size()));
    report[column.key()] = {{"geometric_mean", mean}, {"least", least}};
    fmt::print("# {}: geometric mean {:.2f}, least {:.2f}\n", column.key(), mean, least);
  }
  write_json(report, path);
}

}  // namespace meshard::bench
