#include "tools/export_command.hpp"

#include <unistd.h>

#include <cmath>
#include <memory>

#include "checkpoint/files/disk.hpp"
#include "checkpoint/files/steps.hpp"
#include "tools/export_plan.hpp"
#include "tools/flag_values.hpp"

namespace meshard::tools {
namespace {

namespace fs = std::filesystem;

struct ExportFlags {
  std::string path;
  std::string output;
  std::string origin;
  std::string spacing;
  std::string columns;
  ExportChoices choices;
};

/// The axes that the text leaves out keep their values.
void parse_coordinates(std::string_view flag, const std::string& text, double above,
                       std::array<double, 3>& values) {
  if (text.empty()) return;
  const std::vector parts = detail::split(text, ',');
  for (std::size_t axis = 0; axis < parts.size(); ++axis) {
    const double value = detail::parse_number<double>(parts[axis]).value_or(NAN);
    if (axis >= values.size() || !std::isfinite(value) || value <= above) {
      detail::refuse("{} is \"{}\", but must be up to 3 {} numbers, such as 0.5,0.5,2", flag, text,
                     above == 0 ? "positive" : "finite");
    }
    values[axis] = value;
  }
}

std::optional<Columns> parse_columns(const std::string& text) {
  if (text.empty()) return std::nullopt;
  const std::vector ends = detail::split(text, ':');
  const auto end_at = [&](std::size_t index) -> std::int64_t {
    return ends.size() == 2 ? detail::parse_number<int>(ends[index]).value_or(-1) : -1;
  };
  const Columns columns = {end_at(0), end_at(1) - end_at(0)};
  if (columns.first < 0 || columns.count < 2 || columns.count > 3)
    detail::refuse("--columns is \"{}\", but must give 2 or 3 columns, such as 0:2 or 1:4", text);
  return columns;
}

/// With this ending, ParaView offers only the reader that knows all that an export uses.
fs::path output_of(const ExportFlags& flags) {
  if (!flags.output.empty()) return flags.output;
  fs::path path = fs::path(flags.path).lexically_normal();
  if (!path.has_filename()) path = path.parent_path();
  if (path.filename() == "." || path.filename() == "..") path = fs::canonical(path);
  return path += ".xmf2";
}

void check_output(const fs::path& output) {
  const std::set<fs::path> endings = {".xmf2", ".xdmf2", ".xmf", ".xdmf"};
  if (!endings.contains(output.extension()))
    detail::refuse("{} must end in .xmf2, .xdmf2, .xmf or .xdmf", output.string());
  const fs::path folder = absolute(output).parent_path();
  if (!is_directory(folder)) detail::refuse("there is no folder {}", folder.string());
  for (fs::path above = canonical(folder); above.has_relative_path(); above = above.parent_path()) {
    if (!detail::is_listed(above / detail::kManifestName)) continue;
    detail::refuse(
        "{} would lie in the checkpoint {}, which a series then never deletes; give another "
        "--output",
        output.string(), above.string());
  }
  if (!detail::is_listed(output)) return;
  if (is_regular_file(symlink_status(output))) {
    const detail::File old(output);
    if (old.size() >= kXdmfStart.size() && old.read_text(0, kXdmfStart.size()) == kXdmfStart)
      return;
  }
  detail::refuse("{} is there, and is no earlier export; give another --output", output.string());
}

/// A viewer that reloads the file sees the old text or the new, but never a part.
void replace_export(const fs::path& output, const std::string& text) {
  const fs::path draft = output.parent_path() / fmt::format(".meshard-export-{}", getpid());
  try {
    detail::write_file(draft, text);
    detail::move_entry(draft, output);
  } catch (const Error&) {
    std::error_code ignored;
    fs::remove(draft, ignored);
    throw;
  }
}

void add_steps(const fs::path& path, ExportPlan& plan, bool needs_series) {
  const bool may_be_series = is_directory(path) && !detail::is_listed(path / detail::kManifestName);
  std::vector steps = may_be_series ? detail::steps_in(path) : std::vector<std::int64_t>();
  if (steps.empty()) {
    if (needs_series) detail::refuse("--time needs a series, but {} is none", path.string());
    plan.add_step(detail::read_catalog(path, {}), std::nullopt);
  }
  std::ranges::reverse(steps);
  for (const std::int64_t step : steps) {
    const std::string name = detail::name_of_step(step);
    detail::Catalog catalog;
    try {
      catalog = detail::read_catalog(path / name, {});
    } catch (const Error& error) {
      // A running job may just have deleted it.
      plan.left_out[name] = error.what();
      continue;
    }
    plan.add_step(catalog, step);
  }
}

void print_left_out(const ExportPlan& plan) {
  for (const auto& [name, cause] : plan.left_out)
    fmt::print("left out {}: {}\n", detail::printable(name), detail::printable(cause));
}

void export_xdmf(const ExportFlags& flags) {
  XdmfGeometry geometry;
  parse_coordinates("--origin", flags.origin, -HUGE_VAL, geometry.origin);
  parse_coordinates("--spacing", flags.spacing, 0, geometry.spacing);
  ExportChoices choices = flags.choices;
  choices.columns = parse_columns(flags.columns);
  ExportPlan plan(std::move(choices));
  add_steps(flags.path, plan, !flags.choices.time.empty());
  if (!plan.steps.empty()) plan.check_names();
  const fs::path output = output_of(flags);
  check_output(output);

  print_left_out(plan);
  const auto last = std::find_if(plan.steps.rbegin(), plan.steps.rend(),
                                 [](const XdmfStep& step) { return !step.grids.empty(); });
  if (last == plan.steps.rend()) detail::refuse("{} holds nothing that XDMF can show", flags.path);
  replace_export(output, xdmf_text(plan.steps, geometry, absolute(output).parent_path()));
  for (const XdmfGrid& grid : last->grids) {
    std::vector<std::string> names;
    names.reserve(grid.attributes.size());
    for (const XdmfAttribute& attribute : grid.attributes) names.push_back(attribute.name);
    fmt::print("{} {}{}{}\n", grid.positions.empty() ? "grid" : "points",
               detail::printable(grid.name), names.empty() ? "" : ": ",
               detail::printable(detail::join(names)));
  }
  fmt::print("wrote {} with {}; open it with ParaView's \"XDMF Reader\"\n",
             detail::printable(output.string()), detail::counted(plan.steps.size(), "step"));
}

}  // namespace

void add_export_command(CLI::App& app) {
  const auto flags = std::make_shared<ExportFlags>();
  ExportChoices& choices = flags->choices;
  CLI::App* command = app.add_subcommand(
      "export", "Writes an XDMF file with which ParaView reads a checkpoint or a series in place");
  const auto add_names = [&](const char* flag, std::vector<std::string>& names, const char* help) {
    return command->add_option(flag, names, help)->type_name("NAME")->allow_extra_args(false);
  };
  command->add_option("PATH", flags->path, "A series, or anything that inspect takes")->required();
  command->add_option("-o,--output", flags->output, "The file to write; by default PATH.xmf2");
  command->add_option("--origin", flags->origin, "X,Y,Z of a grid's first point; by default 0");
  command->add_option("--spacing", flags->spacing, "DX,DY,DZ between its points; by default 1");
  add_names("--vector", choices.vectors, "A field whose last dimension has 2 or 3 components");
  add_names("--components", choices.components, "A tensor whose first dimension counts fields");
  CLI::Option* points =
      add_names("--points", choices.points, "The positions of points: a matrix, or X,Y,Z");
  command->add_option("--columns", flags->columns, "FIRST:END of that matrix; by default 0:3")
      ->needs(points);
  add_names("--only", choices.only, "Shows only the tensors that are named so");
  command->add_option("--time", choices.time, "A saved number that gives each step's time");
  command->callback([flags] { export_xdmf(*flags); });
}

}  // namespace meshard::tools
