#include "tools/plan/report_text.hpp"

#include "core/printable.hpp"
#include "core/text.hpp"
#include "tools/drawing.hpp"

namespace meshard::tools {
namespace {

/// Names come from users' files, and must not steer the terminal.
std::string shown(const PlanReport& value) {
  return value.is_string() ? detail::printable(value.get<std::string>()) : value.dump();
}

bool has_pipeline(const PlanReport& report) { return report["stages"].size() > 1; }

std::string describe_heading(const PlanReport& report) {
  std::string text = fmt::format(
      "{}: {} parameters in {} units, on the mesh {} with {} ranks a node ({}).\n{}; prefetch "
      "{}.\n",
      shown(report["model"]), shown(report["parameters"]), shown(report["units"]),
      shown(report["mesh"]), shown(report["ranks_per_node"]), shown(report["device"]),
      shown(report["precision"]), shown(report["prefetch"]));
  if (const PlanReport& batch = report["batch"]; !batch.is_null()) {
    text += fmt::format("A rank runs {} of {} at a time{}.\n",
                        detail::counted(batch["sequences"], "sequence"),
                        detail::counted(batch["length"], "token"),
                        batch["recompute"] == true ? ", and recomputes each layer" : "");
  }
  if (has_pipeline(report)) {
    text +=
        fmt::format("The prefetch, schedule, memory and traffic are of stage {}, the fullest.\n",
                    shown(report["fullest_stage"]));
  }
  for (const PlanReport& assumption : report["assumptions"]) text += shown(assumption) + ".\n";
  return text;
}

/// A row for each pass, with the gathers that start before it and the reductions after it.
Table schedule_table(const PlanReport& schedule) {
  constexpr std::size_t kMostPasses = 40;
  Table rows = {{"starts gathering", "pass", "then starts"}};
  std::vector<std::string> gathers;
  for (const PlanReport& event : schedule) {
    const std::string text = shown(event[0]) + " " + shown(event[1]);
    if (event[0] == "gather") {
      gathers.push_back(shown(event[1]));
    } else if (event[0] == "forward" || event[0] == "backward") {
      if (gathers.size() > 3) gathers = {gathers.front() + " to " + gathers.back()};
      rows.push_back({detail::join(std::exchange(gathers, {})), text, ""});
    } else {
      rows.back()[2] += (rows.back()[2].empty() ? "" : ", ") + text;
    }
  }
  if (rows.size() <= kMostPasses) return rows;
  // The middle of forward, and of backward, repeats itself.
  const auto half = static_cast<std::ptrdiff_t>(rows.size() / 2);
  for (const std::ptrdiff_t first : {half + 1, std::ptrdiff_t{1}}) {
    *(rows.erase(rows.begin() + first + 4, rows.begin() + first + half - 4)) = {"", "...", ""};
  }
  return rows;
}

Table uncut_table(const PlanReport& report) {
  Table rows = {{"left uncut by tp", "as stored", "because"}};
  for (const PlanReport& uncut : report["uncut"]) {
    rows.push_back(
        {shown(uncut["what"]), detail::describe_bytes(uncut["bytes"]), shown(uncut["why"])});
  }
  return rows;
}

Table stage_table(const PlanReport& report) {
  Table rows = {{"stage", "layers", "parameters", "prefetch", "total of a rank"}};
  if (!report["batch"].is_null()) rows[0].emplace_back("microbatches in flight");
  for (const PlanReport& stage : report["stages"]) {
    const int first = stage["first_layer"];
    rows.push_back({std::to_string(rows.size() - 1),
                    fmt::format("{}-{}", first, first + stage["layers"].get<int>() - 1),
                    shown(stage["parameters"]), shown(stage["prefetch"]),
                    detail::describe_bytes(stage["memory"]["total"])});
    if (!report["batch"].is_null()) rows.back().push_back(shown(stage["microbatches_in_flight"]));
  }
  return rows;
}

Table memory_table(const PlanReport& report) {
  const PlanReport& memory = report["memory"];
  const std::string of_stage =
      has_pipeline(report) ? " of stage " + shown(report["fullest_stage"]) : "";
  Table rows = {{"memory of a rank" + of_stage, "", "bytes"}};
  const auto add = [&](std::string name, const PlanReport& bytes) {
    rows.push_back({std::move(name), detail::describe_bytes(bytes), bytes.dump()});
  };
  const auto add_all = [&](const char* basis, const char* suffix) {
    for (const PlanReport& row : report["memory_rows"]) {
      if (row["basis"] != basis || row["bytes"] == 0) continue;
      add(shown(row["name"]) + suffix + (row["place"] == "device" ? "" : " (on the host)"),
          row["bytes"]);
    }
  };
  add_all("build", "");
  add(memory["host"] > 0 ? "all that build() allocates on the GPU" : "all that build() allocates",
      memory["build"]);
  add_all("at_most", ", at most");
  add_all("estimate", ", estimated");
  add(report["batch"].is_null() ? "total, without activations" : "total", memory["total"]);
  if (memory["host"] > 0) add("beside it, on the host", memory["host"]);
  return rows;
}

std::string describe_budget(const PlanReport& report) {
  const auto spare =
      report["budget"].get<std::size_t>() - report["memory"]["total"].get<std::size_t>();
  return fmt::format(
      "That leaves {} of the budget of {}.\nFor this plan, set FsdpOptions::prefetch = {} and "
      "memory_budget = {}{}.\n",
      detail::describe_bytes(spare), detail::describe_bytes(report["budget"]),
      shown(report["prefetch"]), shown(report["memory_budget"]),
      has_pipeline(report) ? " on stage " + shown(report["fullest_stage"]) : "");
}

Table traffic_table(const PlanReport& report) {
  Table rows = {
      {fmt::format("a rank receives, each {}", has_pipeline(report) ? "microbatch" : "step"),
       "inside nodes", "between nodes"}};
  for (const auto& [call, bytes] : report["traffic"].items()) {
    rows.push_back({call, detail::describe_bytes(bytes["inside_nodes"]),
                    detail::describe_bytes(bytes["between_nodes"])});
  }
  return rows;
}

}  // namespace

std::string describe_memory(const PlanReport& report) {
  return (has_pipeline(report) ? align(stage_table(report)) + "\n" : "") +
         align(memory_table(report));
}

std::string describe_plan(const PlanReport& report) {
  std::vector paragraphs = {describe_heading(report), align(schedule_table(report["schedule"]))};
  if (!report["uncut"].empty()) paragraphs.push_back(align(uncut_table(report)));
  paragraphs.push_back(describe_memory(report));
  if (!report["budget"].is_null()) paragraphs.push_back(describe_budget(report));
  paragraphs.push_back(align(traffic_table(report)));
  return detail::join(paragraphs, "\n");
}

}  // namespace meshard::tools
