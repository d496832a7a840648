// Making tensors, and what they say of themselves.

#include "meshard/dist_tensor.hpp"

#include "core/text.hpp"
#include "layout/boxes.hpp"
#include "tensor/company.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard {

using detail::Access;
using detail::TensorState;

namespace {

constexpr std::string_view kMaking = "making a tensor";

/// Collective. The arguments are compared as they are given, so that all ranks refuse them alike.
std::shared_ptr<TensorState> agree_on(detail::GroupState* company, const Mesh& mesh,
                                      const Shape& shape, const Layout& layout, ConstView kind) {
  if (company != nullptr) {
    company->setup().agree(
        kMaking,
        fmt::format("the mesh {}\nthe shape [{}]\nthe layout {}\n{} in {} memory\n{}",
                    detail::describe_axes(mesh.axes()), detail::join(shape), to_string(layout),
                    name_of(kind.dtype()), name_of(kind.device()), detail::join(mesh.ranks())));
  }
  return std::make_shared<TensorState>(mesh, shape, layout, kind.dtype(), kind.device());
}

/// "rank 0 [2, 4], rank 1 [2, 3]", for as many as fit a line or two.
std::string describe_parts(const detail::Distribution& distribution) {
  constexpr std::size_t kMostListed = 8;
  std::vector<std::string> parts;
  for (const int rank : distribution.ranks()) {
    if (parts.size() == kMostListed) return detail::join(parts) + ", and so on";
    parts.push_back(
        fmt::format("rank {} [{}]", rank, detail::join(distribution.box_of(rank).shape)));
  }
  return detail::join(parts);
}

void check_rank(const Mesh& mesh, int rank) {
  const int size = Access::state(mesh).runtime->world().members().size();
  if (rank < 0 || rank >= size) {
    detail::refuse("there is no rank {}: ranks run from 0 to {}", rank, size - 1);
  }
}

}  // namespace

Box box_of(const Mesh& mesh, const Shape& shape, const Layout& layout, int rank) {
  check_rank(mesh, rank);
  return detail::Distribution(Access::state(mesh).shape, mesh.ranks(), shape, layout).box_of(rank);
}

DistTensor::DistTensor(const Mesh& mesh, const Shape& shape, DType dtype, const Layout& layout,
                       const TensorOptions& options) {
  detail::Runtime& runtime = *Access::state(mesh).runtime;
  const detail::SetupTurn turn = runtime.take_setup_turn();
  detail::GroupState* company = detail::company_of(mesh, mesh);
  const Device device = options.device.value_or(runtime.settings().device);
  const std::shared_ptr state = agree_on(company, mesh, shape, layout, {nullptr, 0, dtype, device});
  if (company != nullptr) {
    state->owned = company->transport(device).allocate(state->distribution.padded_count(), dtype,
                                                       /*symmetric=*/false);
    state->memory = state->owned->view();
  }
  state_ = state;
}

DistTensor DistTensor::wrap(const Mesh& mesh, const Shape& shape, const Layout& layout,
                            const LocalArray& memory) {
  const detail::SetupTurn turn = Access::state(mesh).runtime->take_setup_turn();
  detail::GroupState* company = detail::company_of(mesh, mesh);
  const std::shared_ptr state = agree_on(company, mesh, shape, layout, memory.data);
  if (company == nullptr) return Access::make<DistTensor>(state);
  company->setup().all_or_none(kMaking, [&] {
    try {
      if (memory.shape != state->box.shape) {
        detail::refuse(
            "the memory has the shape [{}], but its part has [{}]. The layout gives {}; cut "
            "points describe any other decomposition",
            detail::join(memory.shape), detail::join(state->box.shape),
            describe_parts(state->distribution));
      }
      state->lay_on(memory);
    } catch (const Error& error) {
      detail::fail(error.code(), "rank {}: wrapping a tensor [{}] with the layout {}: {}",
                   state->rank(), detail::join(shape), to_string(layout), error.what());
    }
  });
  return Access::make<DistTensor>(state);
}

const Mesh& DistTensor::mesh() const { return Access::state(*this).mesh; }
const Shape& DistTensor::shape() const { return Access::state(*this).distribution.shape(); }
const Layout& DistTensor::layout() const { return Access::state(*this).distribution.layout(); }
DType DistTensor::dtype() const { return Access::state(*this).memory.dtype(); }
Device DistTensor::device() const { return Access::state(*this).memory.device(); }
const Box& DistTensor::box() const { return Access::state(*this).box; }
View DistTensor::storage() const { return Access::state(*this).view(); }
const std::vector<std::int64_t>& DistTensor::strides() const {
  return Access::state(*this).strides;
}

Box DistTensor::box_of(int rank) const {
  check_rank(mesh(), rank);
  return state_->distribution.box_of(rank);
}

View DistTensor::local() const {
  const TensorState& state = Access::state(*this);
  std::int64_t dense = 1;
  for (std::size_t dim = state.strides.size(); state.count > 0 && dim-- > 0;) {
    if (state.box.shape[dim] > 1 && state.strides[dim] != dense) {
      detail::fail(ErrorCode::misuse,
                   "the part [{}] has the strides [{}], so it is no dense view; use storage() and "
                   "strides()",
                   detail::join(state.box.shape), detail::join(state.strides));
    }
    dense *= state.box.shape[dim];
  }
  return state.view().slice(0, state.count);
}

}  // namespace meshard
