// Scatters and gathers, as redistributions from or to a tensor that is one whole array.

#include "comm/api/mesh_state.hpp"
#include "core/rank_set.hpp"
#include "core/text.hpp"
#include "meshard/cast.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard {

using detail::Access;
using detail::TensorState;

namespace {

enum class Way : bool { scatter, gather };

std::string_view name_of(Way way) {
  return way == Way::scatter ? "scattering a tensor" : "gathering a tensor";
}

void check_whole(const TensorState& tensor, ConstView whole, Way way) {
  constexpr std::string_view kRole = "whole tensor";
  detail::check_view(whole, kRole);
  tensor.environment().check_place(whole, kRole);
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
  if (detail::overlap(whole, tensor.view())) {
    detail::refuse("the view overlaps the tensor's memory; give it memory of its own");
  }
}

/// `whole` lies on the tensor's device, or is empty on a rank that does not hold it.
void move_on_one_device(const DistTensor& handle, View whole, std::optional<int> root, Way way,
                        Caller caller) {
  const TensorState& tensor = Access::state(handle);
  const auto state =
      std::make_shared<TensorState>(root ? detail::mesh_of_one(tensor.mesh, *root) : tensor.mesh,
                                    handle.shape(), Layout(), whole.dtype(), handle.device());
  if (whole.count() > 0) state->memory = whole;
  const auto other = Access::make<DistTensor>(state);
  way == Way::scatter ? handle.copy_from(other, caller) : other.copy_from(handle, caller);
}

// The whole may not fit on one GPU, so the parts come to the host instead.
void move_through_the_host(const DistTensor& handle, View whole, std::optional<int> root, Way way,
                           Caller caller) {
  const TensorState& tensor = Access::state(handle);
  const auto twin = std::make_shared<TensorState>(tensor.mesh, handle.shape(), handle.layout(),
                                                  handle.dtype(), Device::host);
  std::shared_ptr<detail::Allocation> copy_of_whole;
  detail::Bootstrap& setup = detail::union_group(tensor.mesh, tensor.mesh)->bootstrap();
  setup.all_or_none(name_of(way), [&] {
    twin->owned = tensor.environment().host().allocate(tensor.count, handle.dtype());
    twin->memory = twin->owned->view();
    if (whole.device() != Device::host) {
      copy_of_whole = tensor.environment().host().allocate(whole.count(), whole.dtype());
    }
    if (way == Way::scatter) return;
    tensor.patch().read(
        [&](std::size_t begin, View run) { cast(run, twin->memory.slice(begin, run.count())); });
  });
  // Only in an all_gather can some ranks' wholes be on their GPUs.
  move_on_one_device(Access::make<DistTensor>(twin), copy_of_whole ? copy_of_whole->view() : whole,
                     root, way, caller);
  if (copy_of_whole) cast(copy_of_whole->view(), whole);
  if (way == Way::gather) return;
  tensor.patch().write(
      [&](std::size_t begin, View run) { cast(twin->memory.slice(begin, run.count()), run); });
}

/// Without a root, all ranks of the mesh have the whole.
void move_whole(const DistTensor& handle, View whole, std::optional<int> root, Way way,
                Caller caller) {
  const TensorState& tensor = Access::state(handle);
  const detail::SetupLock setting_up = tensor.environment().lock_setup();
  const std::shared_ptr participants = detail::union_group(tensor.mesh, tensor.mesh);
  const std::string_view what = name_of(way);
  if (participants != nullptr) {
    participants->bootstrap().agree(what, root ? fmt::format("the root {}", *root) : "no root");
  }
  if (root && !tensor.mesh.contains(*root)) {
    detail::refuse("{}: the root is rank {}, but the mesh has {}", what, *root,
                   detail::describe_ranks(tensor.mesh.ranks()));
  }
  if (participants == nullptr) return;

  const bool has_whole = !root || *root == tensor.rank();
  participants->bootstrap().all_or_none(what, [&] {
    try {
      if (way == Way::scatter) tensor.check_writable();
      if (has_whole) check_whole(tensor, whole, way);
    } catch (const Error& error) {
      throw detail::prefixed(fmt::format("rank {}: {}", tensor.rank(), what), error);
    }
  });
  if (root) {
    const std::uint64_t given =
        participants->bootstrap().max(what, has_whole ? static_cast<int>(whole.dtype()) : 0);
    if (!has_whole) whole = {nullptr, 0, static_cast<DType>(given)};
  }
  if (participants->bootstrap().all(what, !has_whole || whole.device() == handle.device())) {
    move_on_one_device(handle, whole, root, way, caller);
  } else {
    move_through_the_host(handle, whole, root, way, caller);
  }
}

}  // namespace

void DistTensor::scatter(ConstView whole, int context_root, Caller caller) const {
  // A scatter only reads it.
  const View source(const_cast<void*>(whole.data()), whole.count(), whole.dtype(), whole.device());
  move_whole(*this, source, context_root, Way::scatter, caller);
}

void DistTensor::gather(View whole, int context_root, Caller caller) const {
  move_whole(*this, whole, context_root, Way::gather, caller);
}

void DistTensor::all_gather(View whole, Caller caller) const {
  move_whole(*this, whole, std::nullopt, Way::gather, caller);
}

}  // namespace meshard
