#include "fsdp/muon_plan.hpp"

#include <array>
#include <functional>
#include <map>
#include <queue>
#include <tuple>

namespace meshard::detail {
namespace {

using Matrix = MuonPlan::Matrix;

/// Products want their operands aligned, also in 16 bits.
constexpr std::size_t kWorkAlignment = 128;

std::vector<Matrix> list_matrices(const ModelSpec& spec, std::span<const int> params) {
  std::vector<Matrix> matrices;
  for (const int param : params) {
    const Shape& shape = spec.params()[param].shape;
    if (element_count(shape) == 0) continue;
    for (std::int64_t index = 0; index < (shape.size() == 3 ? shape[0] : 1); ++index)
      matrices.push_back({param, index, shape[shape.size() - 2], shape.back()});
  }
  return matrices;
}

/// The costliest first, each to the rank with the least work so far. With fewer matrices than
/// ranks, the owners are spread over the mesh, and so over its nodes.
void choose_owners(std::vector<Matrix>& matrices, int positions) {
  // No two keys are equal, so all ranks get one order.
  std::ranges::sort(matrices, {}, [](const Matrix& each) {
    return std::tuple(-each.cost(), each.param, each.index);
  });
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  const std::int64_t owners = std::min<std::int64_t>(positions, std::ssize(matrices));
  for (std::int64_t owner = 0; owner < owners; ++owner)
    loads.emplace(0, owner * positions / owners);
  for (Matrix& matrix : matrices) {
    const auto [load, owner] = loads.top();
    loads.pop();
    matrix.owner = owner;
    loads.emplace(load + matrix.cost(), owner);
  }
  std::ranges::sort(matrices, {}, [](const Matrix& each) {
    return std::tuple(each.owner, each.param, each.index);
  });
}

/// The position that has the coordinates of `other` along the axes, and its own along the rest.
int moved_to(const MeshShape& mesh, int position, const Axes& axes, int other) {
  for (const std::string& name : axes) {
    const int axis = mesh.index_of(name);
    position +=
        (mesh.coordinate(other, axis) - mesh.coordinate(position, axis)) * mesh.stride(axis);
  }
  return position;
}

/// Finds what any position keeps of a matrix.
class Holdings {
 public:
  /// A run of the position's part of the matrix.
  struct Holding {
    const Box* part = nullptr;
    std::size_t in_piece = 0;
    std::size_t in_matrix = 0;
    std::size_t count = 0;
  };

  Holdings(const ModelSpec& spec, const Plan& plan) : spec_(spec), plan_(plan) {}

  Holding of(const Matrix& matrix, int position) {
    const ModelSpec::Param& param = spec_.params()[matrix.param];
    const auto [parts, is_new] = parts_.try_emplace(matrix.param);
    if (is_new) parts->second = spec_.parts_of(param);
    const Box& part = parts->second[spec_.part_at(param, position)];
    const bool is_stack = part.shape.size() == 3;
    const std::int64_t index = is_stack ? matrix.index - part.offset[0] : 0;
    if (index < 0 || (is_stack && index >= part.shape[0])) return {};

    int member = 0;
    for (const std::string& axis : plan_.shard_groups[plan_.units[param.unit].shard_group].axes)
      member = (member * spec_.mesh().size(axis)) + spec_.mesh().coordinate(position, axis);
    const Plan::Piece piece = plan_.piece(matrix.param, element_count(part.shape), member);
    const std::size_t each = part.shape[part.shape.size() - 2] * part.shape.back();
    const std::size_t begin = std::max(piece.part_offset, index * each);
    const std::size_t end = std::min(piece.part_offset + piece.count, (index + 1) * each);
    if (begin >= end) return {};
    return {&part, begin - piece.part_offset, begin - (index * each), end - begin};
  }

 private:
  const ModelSpec& spec_;
  const Plan& plan_;
  std::map<int, std::vector<Box>> parts_;  ///< By parameter.
};

/// From a holding that lies at `in_inbox` into the whole matrix.
kernels::BoxCopy copy_into(const Matrix& matrix, const Holdings::Holding& holding,
                           std::size_t in_inbox) {
  const std::span shape = std::span(holding.part->shape).last(2);
  const std::span offset = std::span(holding.part->offset).last(2);
  const std::array<std::int64_t, 2> in_part = {shape[1], 1};
  const std::array<std::int64_t, 2> in_whole = {matrix.columns, 1};
  kernels::BoxCopy copy = kernels::BoxCopy::of(
      shape, {static_cast<std::int64_t>(in_inbox - holding.in_matrix), in_part},
      {(offset[0] * matrix.columns) + offset[1], in_whole});
  copy.begin = holding.in_matrix;
  copy.count = holding.count;
  return copy;
}

void plan_inbox(MuonPlan& plan, const ModelSpec& spec, const Roles& roles, Holdings& holdings) {
  std::vector<Axes> copy_axes;
  copy_axes.reserve(plan.owned.size());
  for (const MuonPlan::Owned& each : plan.owned)
    copy_axes.push_back(roles.copy_axes(each.matrix.param));
  for (int position = 0; position < std::ssize(plan.peers); ++position) {
    if (!plan.peers[position].is_in_own_replica) continue;
    const std::size_t start = plan.inbox_count;
    for (std::size_t index = 0; index < plan.owned.size(); ++index) {
      MuonPlan::Owned& own = plan.owned[index];
      const Holdings::Holding holding = holdings.of(own.matrix, position);
      if (holding.count == 0) continue;
      const kernels::BoxCopy copy = copy_into(own.matrix, holding, plan.inbox_count);
      own.packing.entries.push_back({copy.reversed(), holding.count});
      // A matrix can have copies within one replica too, such as a router along "ep".
      if (moved_to(spec.mesh(), position, copy_axes[index], spec.position()) == position)
        own.unpacking.entries.push_back({copy, holding.count});
      plan.inbox_count += holding.count;
    }
    plan.peers[position].in_inbox = {start, plan.inbox_count - start};
  }
}

}  // namespace

double MuonPlan::Matrix::cost() const {
  const auto side = static_cast<double>(gram_size());
  return side * ((2 * static_cast<double>(count())) + (side * side));
}

MuonPlan::MuonPlan(const ModelSpec& spec, const Plan& plan, std::span<const int> params)
    : matrices(list_matrices(spec, params)), peers(spec.mesh().positions()) {
  const MeshShape& mesh = spec.mesh();
  const int self = spec.position();
  choose_owners(matrices, mesh.positions());

  Holdings holdings(spec, plan);
  for (const Matrix& matrix : matrices) {
    if (matrix.owner == self) {
      owned.push_back({matrix});
      largest_matrix = std::max(largest_matrix, round_up(matrix.count(), kWorkAlignment));
      largest_gram =
          std::max(largest_gram, round_up(matrix.gram_size() * matrix.gram_size(), kWorkAlignment));
    }
    const Holdings::Holding holding = holdings.of(matrix, self);
    if (holding.count == 0) continue;
    Slice& slice = peers[matrix.owner].in_outbox;
    slice = {outbox_count - slice.count, slice.count + holding.count};
    runs.push_back({matrix.param, holding.in_piece, outbox_count, holding.count});
    outbox_count += holding.count;
  }

  const Roles roles(spec);
  Axes replica_axes = params.empty() ? Axes() : roles.copy_axes(params[0]);
  for (const int param : params) {
    const Axes own = roles.copy_axes(param);
    std::erase_if(replica_axes, [&](const std::string& axis) { return !has(own, axis); });
  }
  for (int position = 0; position < mesh.positions(); ++position)
    peers[position].is_in_own_replica = moved_to(mesh, position, replica_axes, self) == position;
  plan_inbox(*this, spec, roles, holdings);
  for (int position = 0; position < mesh.positions(); ++position)
    peers[position].in_inbox = peers[moved_to(mesh, position, replica_axes, self)].in_inbox;
}

}  // namespace meshard::detail
