// Sees what each mesh axis does in a transfer, and whether that makes it one collective.

#include "layout/transfer.hpp"

#include <algorithm>
#include <span>

#include "core/arithmetic.hpp"
#include "layout/exchange.hpp"

namespace meshard::detail {
namespace {

using AxisList = std::vector<int>;

AxisList axes_where(const Distribution& of, const auto& condition) {
  AxisList found;
  for (int axis = 0; axis < std::ssize(of.mesh().axes()); ++axis) {
    if (of.mesh().size(axis) > 1 && condition(axis)) found.push_back(axis);
  }
  return found;
}

std::vector<std::string> names_of(const AxisList& axes, const Distribution& of) {
  std::vector<std::string> names;
  for (const int axis : axes) names.push_back(of.mesh().axes()[axis].name);
  return names;
}

bool is_whole_everywhere(const Distribution& of) {
  return axes_where(of, [&](int axis) { return !of.replicates(axis); }).empty();
}

bool has_ranks_of(const Distribution& first, const Distribution& second) {
  return first.ranks().size() == second.ranks().size() &&
         std::ranges::all_of(first.ranks(),
                             [&](int rank) { return second.position_of(rank).has_value(); });
}

/// How many of a dimension's cuts two distributions on one mesh share.
std::size_t common_levels(const Distribution& from, const Distribution& to, std::size_t dim) {
  return std::ranges::mismatch(from.levels(dim), to.levels(dim)).in1 - from.levels(dim).begin();
}

// Where the target only cuts further by axes that replicate, each replica sends its own share.
void narrow_to_target(Distribution& from, const Distribution& to) {
  for (std::size_t dim = 0; dim < from.shape().size(); ++dim) {
    for (std::size_t level = common_levels(from, to, dim);
         level == from.levels(dim).size() && level < to.levels(dim).size() &&
         from.replicates(to.levels(dim)[level].axis);
         ++level) {
      from.cut_further(dim, to.levels(dim)[level]);
    }
  }
}

/// What differs between two distributions on one mesh.
struct Changes {
  Changes(const Distribution& from, const Distribution& to) {
    for (std::size_t dim = 0; dim < from.shape().size(); ++dim) {
      const std::size_t common = common_levels(from, to, dim);
      for (const auto& level : std::span(from.levels(dim)).subspan(common))
        undone.push_back(level.axis);
      for (const auto& level : std::span(to.levels(dim)).subspan(common))
        made.push_back(level.axis);
    }
    const auto changes = [&](int axis) { return from.partial(axis) != to.partial(axis); };
    reduced = axes_where(from, [&](int axis) { return from.partial(axis) && changes(axis); });
    summed = axes_where(to, [&](int axis) { return to.partial(axis) == Op::sum && changes(axis); });
    all = axes_where(from, [&](int axis) {
      return has(undone, axis) || has(made, axis) || has(reduced, axis) || has(summed, axis);
    });
  }

  static bool has(const AxisList& axes, int axis) { return std::ranges::count(axes, axis) > 0; }

  [[nodiscard]] TransferKind move() const {
    if (!summed.empty())
      return reduced.empty() ? TransferKind::exchange : TransferKind::reduce_and_exchange;
    if (reduced.empty()) {
      if (!made.empty()) return TransferKind::exchange;
      return undone.empty() ? TransferKind::local : TransferKind::all_gather;
    }
    if (undone.empty() && made.empty()) return TransferKind::all_reduce;
    const bool scatters =
        undone.empty() && std::ranges::all_of(reduced, [&](int axis) { return has(made, axis); });
    return scatters ? TransferKind::reduce_scatter : TransferKind::reduce_and_exchange;
  }

  AxisList undone;   ///< Cuts of the source alone, by dimension and in their order.
  AxisList made;     ///< Of the target alone.
  AxisList reduced;  ///< Partial in the source alone.
  AxisList summed;   ///< Sums in the target alone.
  AxisList all;      ///< Along the others, nothing moves.
};

std::int64_t add_whole(std::vector<Stretch>& stretches, int peer, Box box) {
  const std::int64_t count = element_count(box.shape);
  if (count > 0) stretches.push_back({peer, std::move(box), {.count = count}});
  return count;
}

std::vector<int> group_of(const Distribution& on, int position,
                          const std::vector<std::string>& axes) {
  std::vector<int> members = on.mesh().slice(position, axes);
  for (int& member : members) member = on.ranks()[member];
  return members;
}

void plan_collective(const Distribution& from, const Distribution& to, int rank, int position,
                     Transfer& plan) {
  if (plan.move == TransferKind::local) {
    if (to.count_of(rank) > 0) plan.kept = to.box_of(rank);
    return;
  }
  const std::vector<int> members = group_of(
      from, position, plan.move == TransferKind::all_gather ? plan.move_axes : plan.reduce_axes);
  const std::int64_t others = std::ssize(members) - 1;
  if (plan.move == TransferKind::all_gather) {
    plan.sent = others * add_whole(plan.sends, Stretch::kAll, from.box_of(rank));
    for (const int member : members) add_whole(plan.receives, member, from.box_of(member));
    plan.received = to.count_of(rank) - from.count_of(rank);
    return;
  }
  const std::int64_t own = add_whole(plan.receives, Stretch::kAll, to.box_of(rank));
  if (plan.move == TransferKind::reduce_scatter) {
    for (const int member : members) plan.sent += add_whole(plan.terms, member, to.box_of(member));
    plan.terms_sent = plan.sent -= own;
    plan.terms_received = plan.received = others * own;
    return;
  }
  add_whole(plan.terms, Stretch::kAll, to.box_of(rank));
  const FlatRange slice =
      even_part(own, others + 1, std::ranges::find(members, rank) - members.begin());
  plan.terms_sent = own - slice.count;
  plan.terms_received = others * slice.count;
  plan.sent = plan.received = plan.terms_sent + plan.terms_received;
}

void plan_broadcast(const Distribution& from, const Distribution& to, int rank, Transfer& plan) {
  const int root = from.ranks()[0];
  if (!to.position_of(rank)) return;
  const std::int64_t count = add_whole(plan.receives, root, to.box_of(rank));
  if (rank == root) add_whole(plan.sends, Stretch::kAll, to.box_of(rank));
  plan.sent = rank == root ? count * (std::ssize(to.ranks()) - 1) : 0;
  plan.received = rank == root ? 0 : count;
}

void set_reduction(const Distribution& from, const AxisList& axes, Transfer& plan) {
  plan.reduce_axes = names_of(axes, from);
  for (const int axis : axes) {
    const Op op = from.partial(axis).value_or(Op::sum);
    if (op != Op::sum) plan.op = op;
    if (op == Op::avg) plan.divisor *= from.mesh().size(axis);
  }
}

Transfer plan_on_one_mesh(Distribution& from, const Distribution& to, int rank) {
  narrow_to_target(from, to);
  const Changes changes(from, to);
  Transfer plan;
  plan.move = changes.move();
  plan.zeroes = !changes.summed.empty();
  set_reduction(from, changes.reduced, plan);
  const bool exchanges = plan.move >= TransferKind::exchange;
  if (exchanges) plan.move_axes = names_of(changes.all, from);
  if (plan.move == TransferKind::all_gather) plan.move_axes = names_of(changes.undone, from);

  const std::optional position = from.position_of(rank);
  if (!position) return plan;
  if (!exchanges) {
    plan_collective(from, to, rank, *position, plan);
    return plan;
  }
  const auto party = [&](const Distribution& side, const AxisList& terms) {
    Party made{.distribution = side, .term_axes = terms, .copy_axes = {}};
    for (const int axis : axes_where(side, [&](int each) { return !side.cuts_by(each); })) {
      if (!Changes::has(changes.all, axis)) {
        made.base += side.mesh().coordinate(*position, axis) * side.mesh().stride(axis);
      } else if (!Changes::has(terms, axis)) {
        made.copy_axes.push_back(axis);
      }
    }
    return made;
  };
  plan_exchange(party(from, changes.reduced), party(to, changes.summed), rank, plan);
  return plan;
}

Transfer plan_between_meshes(const Distribution& from, const Distribution& to, int rank) {
  const Party source{
      .distribution = from,
      .term_axes = axes_where(from, [&](int axis) { return from.partial(axis).has_value(); }),
      .copy_axes = axes_where(from, [&](int axis) { return from.replicates(axis); })};
  const auto sums = [&](int axis) { return to.partial(axis) == Op::sum; };
  const Party target{
      .distribution = to,
      .term_axes = axes_where(to, sums),
      .copy_axes = axes_where(to, [&](int axis) { return !to.cuts_by(axis) && !sums(axis); })};
  Transfer plan;
  if (from.ranks().size() == 1 && to.position_of(from.ranks()[0]) && to.ranks().size() > 1 &&
      is_whole_everywhere(to)) {
    plan.move = TransferKind::broadcast;
    plan_broadcast(from, to, rank, plan);
    return plan;
  }
  plan.move = source.term_axes.empty() ? TransferKind::exchange : TransferKind::reduce_and_exchange;
  plan.zeroes = !target.term_axes.empty();
  set_reduction(from, source.term_axes, plan);
  plan_exchange(source, target, rank, plan);
  return plan;
}

}  // namespace

Transfer plan_transfer(Distribution from, Distribution to, int rank) {
  // Such a target is the same on any mesh of its ranks, and on the source's it can be a collective.
  if (is_whole_everywhere(to) && has_ranks_of(from, to)) {
    to = Distribution(from.mesh(), from.ranks(), from.shape(), {});
  }
  return from.has_mesh_of(to) ? plan_on_one_mesh(from, to, rank)
                              : plan_between_meshes(from, to, rank);
}

}  // namespace meshard::detail
