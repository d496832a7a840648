// Making tensors, and their local calls.

#include "meshard/dist_tensor.hpp"

#include "comm/api/mesh_state.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"
#include "layout/halo.hpp"
#include "tensor/fill.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard {

using detail::Access;
using detail::TensorState;

namespace {

constexpr std::string_view kMaking = "making a tensor";

/// Collective. The arguments are compared as they are given, so that all ranks refuse them alike.
std::shared_ptr<TensorState> agree_on(detail::Communicator* participants, const Mesh& mesh,
                                      const Shape& shape, const Layout& layout, ConstView kind,
                                      const Ghosts& ghosts) {
  if (participants != nullptr) {
    participants->bootstrap().agree(
        kMaking,
        fmt::format("the mesh {}\nthe shape [{}]\nthe layout {}\n{} in {} memory\nghost widths "
                    "[{}], periodic [{}], corners {}\n{}",
                    detail::describe_axes(mesh.axes()), detail::join(shape), to_string(layout),
                    name_of(kind.dtype()), name_of(kind.device()), detail::join(ghosts.width),
                    detail::join(std::vector<int>(ghosts.periodic.begin(), ghosts.periodic.end())),
                    ghosts.corners, detail::join(mesh.ranks())));
  }
  detail::check_view({nullptr, 0, kind.dtype(), kind.device()}, "tensor");
  return std::make_shared<TensorState>(mesh, shape, layout, kind.dtype(), kind.device(), ghosts);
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

/// Collective. A rank that gives no memory has the dtype and device of those that do.
ConstView kind_of(detail::Communicator* participants, ConstView memory) {
  if (participants == nullptr) return memory;
  constexpr std::uint64_t kDevices = 4;
  const auto own = (static_cast<std::uint64_t>(memory.dtype()) * kDevices) +
                   static_cast<std::uint64_t>(memory.device());
  const std::uint64_t any =
      participants->bootstrap().max(kMaking, memory.count() > 0 ? own + 1 : 0);
  if (memory.count() > 0 || any == 0) return memory;
  return {nullptr, 0, static_cast<DType>((any - 1) / kDevices),
          static_cast<Device>((any - 1) % kDevices)};
}

detail::Patch patch_to_write(const TensorState& tensor) {
  tensor.check_writable();
  return tensor.patch();
}

void check_rank(const Mesh& mesh, int rank) {
  const int size = static_cast<int>(Access::state(mesh).environment->topology().node_of.size());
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
  detail::Environment& environment = *Access::state(mesh).environment;
  const detail::SetupLock setting_up = environment.lock_setup();
  const std::shared_ptr participants = detail::union_group(mesh, mesh);
  const Device device = options.device.value_or(environment.settings().device);
  const std::shared_ptr state = agree_on(participants.get(), mesh, shape, layout,
                                         {nullptr, 0, dtype, device}, options.ghosts);
  if (participants != nullptr && detail::with_ghosts(shape, state->ghosts) != shape) {
    const std::size_t count = element_count(detail::with_ghosts(state->box.shape, state->ghosts));
    state->owned = participants->allocate(device, {.count = count, .dtype = dtype});
    state->lay_on({.data = state->owned->view(), .shape = state->box.shape});
  } else if (participants != nullptr) {
    const std::size_t padded = state->distribution.padded_count();
    state->owned = participants->allocate(
        device, {.count = padded, .dtype = dtype, .padding = padded - state->count});
    state->memory = state->owned->view();
  }
  state_ = state;
}

DistTensor DistTensor::wrap(const Mesh& mesh, const Shape& shape, const Layout& layout,
                            const LocalArray& memory) {
  const detail::SetupLock setting_up = Access::state(mesh).environment->lock_setup();
  const std::shared_ptr participants = detail::union_group(mesh, mesh);
  const std::shared_ptr state = agree_on(participants.get(), mesh, shape, layout,
                                         kind_of(participants.get(), memory.data), memory.ghosts);
  if (participants == nullptr) return Access::make<DistTensor>(state);
  participants->bootstrap().all_or_none(kMaking, [&] {
    try {
      if (memory.shape != state->box.shape) {
        detail::refuse(
            "the memory has the shape [{}], but its part has [{}]{}. The layout gives {}; cut "
            "points describe any other decomposition",
            detail::join(memory.shape), detail::join(state->box.shape),
            memory.ghosts.width.empty() ? "" : ", and neither counts ghost cells",
            describe_parts(state->distribution));
      }
      state->lay_on(memory);
    } catch (const Error& error) {
      throw detail::prefixed(fmt::format("rank {}: wrapping a tensor [{}] with the layout {}",
                                         state->rank(), detail::join(shape), to_string(layout)),
                             error);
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
View DistTensor::storage() const& { return Access::state(*this).view(); }
const std::vector<std::int64_t>& DistTensor::strides() const {
  return Access::state(*this).strides;
}

Box DistTensor::box_of(int rank) const {
  check_rank(mesh(), rank);
  return state_->distribution.box_of(rank);
}

const Ghosts& DistTensor::ghosts() const { return Access::state(*this).ghosts; }

View DistTensor::storage_with_ghosts() const& {
  const View part = storage();
  return state_->ghosts_before > 0 ? state_->padded : part;
}

void* DistTensor::checked_start(DType dtype, std::size_t dims) const {
  if (dtype != this->dtype() || dims != shape().size()) {
    detail::refuse("a tensor of {} [{}] was read as {} in {}", name_of(this->dtype()),
                   detail::join(shape()), name_of(dtype), detail::counted(dims, "dimension"));
  }
  return storage().data();
}

int DistTensor::owner_of(Index index) const {
  const TensorState& tensor = Access::state(*this);
  const Shape& whole = tensor.distribution.shape();
  if (index.size() != whole.size()) {
    detail::refuse("the index [{}] is not one of the shape [{}]", detail::join(index),
                   detail::join(whole));
  }
  int position = tensor.distribution.position_of(tensor.rank()).value_or(0);
  for (std::size_t dim = 0; dim < whole.size(); ++dim) {
    std::int64_t along = index[dim];
    if (along < 0 || along >= whole[dim]) {
      if (!tensor.ghosts.periodic[dim] || whole[dim] == 0) return kNobody;
      along = ((along % whole[dim]) + whole[dim]) % whole[dim];
    }
    position = tensor.distribution.with_index(position, dim, along);
  }
  return tensor.distribution.ranks()[position];
}

View DistTensor::local() const& {
  const detail::Patch part = Access::state(*this).patch();
  if (!part.is_dense()) {
    detail::fail(ErrorCode::misuse,
                 "the part [{}] has the strides [{}], so it is no dense view; use cells(), or "
                 "storage() and strides()",
                 detail::join(part.box.shape), detail::join(part.strides));
  }
  return part.memory.slice(0, part.count);
}

void DistTensor::fill_rows(const detail::RowFiller& filler) const {
  detail::check_filler(filler, dtype());
  fill_patch(patch_to_write(*state_), filler);
}

void DistTensor::fill_uniform(Seed seed, double low, double high) const {
  const kernels::RandomFill fill = detail::uniform_fill(dtype(), seed.value, low, high);
  fill_patch(patch_to_write(*state_), fill);
}

void DistTensor::fill_normal(Seed seed, double mean, double deviation) const {
  const kernels::RandomFill fill = detail::normal_fill(dtype(), seed.value, mean, deviation);
  fill_patch(patch_to_write(*state_), fill);
}

}  // namespace meshard
