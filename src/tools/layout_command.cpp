#include "tools/layout_command.hpp"

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "layout/boxes.hpp"
#include "layout/transfer.hpp"
#include "tools/drawing.hpp"
#include "tools/mesh_flag.hpp"

namespace meshard::tools {
namespace {

using detail::Distribution;
using detail::join;
using detail::refuse;
using Json = nlohmann::ordered_json;

constexpr int kMostListed = 64;
// All ranks' plans together cost the square of their number.
constexpr int kMostPlanned = 1024;

struct LayoutFlags {
  std::string mesh;
  std::string shape;
  std::string split;
  std::optional<std::string> to;
  bool json = false;
};

Shape parse_shape(std::string_view text) {
  Shape shape;
  if (text.empty()) return shape;
  for (const std::string_view entry : detail::split(text, ',')) {
    const std::optional size = detail::parse_number<std::int64_t>(entry);
    if (!size) {
      const bool is_huge =
          !entry.empty() && entry.find_first_not_of("0123456789") == std::string_view::npos;
      refuse(R"(the shape "{}" has the size "{}", which {})", text, entry,
             is_huge ? "overflows" : R"(is no whole number; write it as in "8,4")");
    }
    shape.push_back(*size);
  }
  return shape;
}

Distribution distribute(const LayoutFlags& flags, const std::string& split) {
  const detail::MeshShape mesh = parse_sized_mesh(flags.mesh);
  std::vector<int> ranks(mesh.positions());
  std::iota(ranks.begin(), ranks.end(), 0);
  return {mesh, ranks, parse_shape(flags.shape), parse_split(split)};
}

/// The elements of its new part that a rank does not hold already.
std::int64_t lacked_by(int rank, const Distribution& from, const Distribution& to) {
  return to.count_of(rank) -
         element_count(detail::intersection(from.box_of(rank), to.box_of(rank)).shape);
}

/// In floating point, since a huge tensor on many replicas passes 2^63.
double lacked_by_all(const Distribution& from, const Distribution& to) {
  double all = 0;
  for (const int rank : from.ranks()) all += static_cast<double>(lacked_by(rank, from, to));
  return all;
}

Json json_of(const Distribution& tensor, int rank) {
  const Box box = tensor.box_of(rank);
  return {{"shape", box.shape}, {"offset", tensor.count_of(rank) > 0 ? Json(box.offset) : Json()}};
}

void print_json(const Distribution& from, const std::optional<Distribution>& to) {
  Json all = {{"ranks", Json::array()}};
  for (const int rank : from.ranks()) {
    Json entry = json_of(from, rank);
    if (to) {
      entry["to"] = json_of(*to, rank);
      entry["receives"] = lacked_by(rank, from, *to);
      entry["sends"] = std::ssize(from.ranks()) <= kMostPlanned
                           ? Json(plan_transfer(from, *to, rank).sent)
                           : Json();
    }
    all["ranks"].push_back(entry);
  }
  if (to)
    all["move"] = name_of(lacked_by_all(from, *to) > 0 ? plan_transfer(from, *to, 0).move
                                                       : TransferKind::local);
  fmt::print("{}\n", all.dump());
}

std::string describe_part(const Distribution& tensor, int rank) {
  const Box box = tensor.box_of(rank);
  std::vector<std::string> ranges;
  ranges.reserve(box.shape.size());
  for (std::size_t dim = 0; dim < box.shape.size(); ++dim) {
    ranges.push_back(fmt::format("{}:{}", box.offset[dim], box.offset[dim] + box.shape[dim]));
  }
  return tensor.count_of(rank) > 0 ? fmt::format("[{}]", join(ranges)) : "nothing";
}

void print_layout(const Distribution& tensor) {
  fmt::print("The split {} of the shape [{}], on the mesh {}. Storage is padded to {}.\n\n{}\n",
             to_string(tensor.layout()), join(tensor.shape()),
             detail::describe_axes(tensor.mesh().axes()),
             detail::counted(tensor.padded_count(), "element"), draw(tensor));
}

void add_move(std::vector<std::string>& row, const Distribution& from, const Distribution& to,
              int rank) {
  const detail::Transfer plan = plan_transfer(from, to, rank);
  std::vector<int> senders;
  for (const detail::Stretch& stretch : plan.receives) {
    if (stretch.peer != rank) senders.push_back(stretch.peer);
  }
  row.insert(row.end(), {describe_part(to, rank), std::to_string(plan.sent),
                         std::to_string(plan.received), name_some(senders)});
}

void print_ranks(const Distribution& from, const std::optional<Distribution>& to) {
  Table table = {{"rank"}};
  for (const Axis& axis : from.mesh().axes()) table[0].push_back(axis.name);
  table[0].insert(table[0].end(), {"shape", "holds"});
  if (to) table[0].insert(table[0].end(), {"will hold", "sends", "receives", "from"});
  const auto size = static_cast<int>(from.ranks().size());
  for (int rank = 0; rank < std::min(size, kMostListed); ++rank) {
    std::vector<std::string>& row = table.emplace_back(1, std::to_string(rank));
    for (const Axis& axis : from.mesh().axes())
      row.push_back(std::to_string(from.mesh().coordinate(rank, axis.name)));
    row.insert(row.end(),
               {fmt::format("[{}]", join(from.box_of(rank).shape)), describe_part(from, rank)});
    if (to) add_move(row, from, *to, rank);
  }
  fmt::print("{}", align(table));
  if (size > kMostListed) fmt::print("... and {} more, which --json lists\n", size - kMostListed);
}

void show_layout(const LayoutFlags& flags) {
  const Distribution from = distribute(flags, flags.split);
  std::optional<Distribution> to;
  if (flags.to) to = distribute(flags, *flags.to);
  if (flags.json) {
    print_json(from, to);
    return;
  }
  print_layout(from);
  if (to) print_layout(*to);
  print_ranks(from, to);
  if (!to) return;
  const double moved = lacked_by_all(from, *to);
  if (moved == 0) {
    fmt::print("\nThe move is local: nothing passes between ranks.\n");
    return;
  }
  const detail::Transfer plan = plan_transfer(from, *to, 0);
  fmt::print("\nThe move is an {} along {}, in which ranks receive {:.0f} element{}.\n",
             name_of(plan.move), join(plan.move_axes, "+"), moved, moved == 1 ? "" : "s");
}

}  // namespace

void add_layout_command(CLI::App& app) {
  const auto flags = std::make_shared<LayoutFlags>();
  CLI::App* command = app.add_subcommand("layout", "Draws which rank holds what of a tensor");
  command->add_option("--mesh", flags->mesh, "The axes, as in dp=3,tp=2")->required();
  command->add_option("--shape", flags->shape, "The size of each dimension, as in 8,4")->required();
  command->add_option(
      "--split", flags->split,
      "The axes that cut each dimension, as in tp+dp,- or with cut points dp:3:7,-");
  command->add_option_function<std::string>(
      "--to", [flags](const std::string& split) { flags->to = split; },
      "Another split: shows what a redistribution would move");
  command->add_flag("--json", flags->json, "Prints JSON");
  command->callback([flags] { show_layout(*flags); });
}

}  // namespace meshard::tools
