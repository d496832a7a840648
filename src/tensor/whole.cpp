// Scatters and gathers, as redistributions from or to a tensor that is one whole array.

#include "core/text.hpp"
#include "meshard/cast.hpp"
#include "tensor/company.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard {

using detail::Access;
using detail::TensorState;

namespace {

enum class Way : bool { scatter, gather };

Mesh mesh_of_one(const TensorState& tensor, int root) {
  return Access::make<Mesh>(std::make_shared<const detail::MeshState>(
      detail::MeshState{.runtime = Access::state(tensor.mesh).runtime,
                        .identity = "a root",
                        .shape = {{{"root", 1}}, 1},
                        .ranks = {root},
                        .position = root == tensor.rank() ? std::optional(0) : std::nullopt}));
}

void check_whole(const TensorState& tensor, ConstView whole, Way way) {
  constexpr std::string_view kRole = "whole tensor";
  detail::check_view(whole, kRole);
  tensor.runtime().check_place(whole, kRole);
  const Shape& shape = tensor.distribution.shape();
  if (whole.count() != static_cast<std::size_t>(element_count(shape))) {
    detail::refuse("the view holds {} elements, but the shape [{}] has {}", whole.count(),
                   detail::join(shape), element_count(shape));
  }
  if (whole.device() != tensor.memory.device() && whole.device() != Device::host) {
    detail::refuse("the view is GPU memory, but the tensor lies on the host");
  }
  way == Way::scatter ? detail::check_castable(whole.dtype(), tensor.memory.dtype())
                      : detail::check_castable(tensor.memory.dtype(), whole.dtype());
  if (detail::overlap(whole, tensor.memory)) {
    detail::refuse("the view overlaps the tensor's memory; give it memory of its own");
  }
}

/// Without a root, all ranks of the mesh have the whole.
void move_whole(const DistTensor& handle, View whole, std::optional<int> root, Way way,
                std::source_location caller) {
  const TensorState& tensor = Access::state(handle);
  const detail::SetupTurn turn = tensor.runtime().take_setup_turn();
  detail::GroupState* company = detail::company_of(tensor.mesh, tensor.mesh);
  if (company == nullptr) return;
  const std::string_view what = way == Way::scatter ? "scattering a tensor" : "gathering a tensor";
  company->setup().agree(what, root ? fmt::format("the root {}", *root) : "no root");
  if (root && !tensor.mesh.contains(*root)) {
    detail::refuse("{}: the root is rank {}, but the mesh has {}", what, *root,
                   detail::describe_ranks(tensor.mesh.ranks()));
  }

  const bool has_whole = !root || *root == tensor.rank();
  std::shared_ptr<detail::Allocation> on_gpu;
  company->setup().all_or_none(what, [&] {
    if (!has_whole) return;
    try {
      check_whole(tensor, whole, way);
    } catch (const Error& error) {
      detail::fail(error.code(), "rank {}: {}: {}", tensor.rank(), what, error.what());
    }
    if (whole.device() == handle.device()) return;
    on_gpu = tensor.runtime().device(handle.device()).allocate(whole.count(), whole.dtype());
    if (way == Way::scatter) cast(whole, on_gpu->view());
  });
  DType dtype = whole.dtype();
  if (root) {
    const std::vector all = company->setup().gather(what, has_whole ? static_cast<int>(dtype) : 0);
    dtype = static_cast<DType>(std::ranges::max(all));
  }

  const auto state =
      std::make_shared<TensorState>(root ? mesh_of_one(tensor, *root) : tensor.mesh, handle.shape(),
                                    Layout(), dtype, handle.device());
  if (has_whole) state->memory = on_gpu ? on_gpu->view() : whole;
  const auto other = Access::make<DistTensor>(state);
  way == Way::scatter ? handle.copy_from(other, caller) : other.copy_from(handle, caller);
  if (on_gpu && way == Way::gather) cast(on_gpu->view(), whole);
}

}  // namespace

void DistTensor::scatter(ConstView whole, int root, Caller caller) const {
  // A scatter only reads it.
  const View source(const_cast<void*>(whole.data()), whole.count(), whole.dtype(), whole.device());
  move_whole(*this, source, root, Way::scatter, caller);
}

void DistTensor::gather(View whole, int root, Caller caller) const {
  move_whole(*this, whole, root, Way::gather, caller);
}

void DistTensor::all_gather(View whole, Caller caller) const {
  move_whole(*this, whole, std::nullopt, Way::gather, caller);
}

}  // namespace meshard
