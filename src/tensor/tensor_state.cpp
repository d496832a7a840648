#include "tensor/tensor_state.hpp"

#include <algorithm>

#include "core/rank_set.hpp"
#include "core/text.hpp"
#include "layout/boxes.hpp"
#include "layout/halo.hpp"

namespace meshard::detail {
namespace {

void check_partial(const Layout& layout, DType dtype) {
  for (const auto& [axis, op] : layout.partial()) {
    if ((dtype > DType::c128 && !is_integer(dtype)) || (is_complex(dtype) && !adds(op))) {
      refuse("the axis \"{}\" is partial, but {} has no {}", axis, name_of(dtype), name_of(op));
    }
    if (op == Op::avg && !is_castable_float(dtype) && !is_complex(dtype)) {
      refuse("the axis \"{}\" is a partial avg, which would wrap and truncate in {}; use a sum",
             axis, name_of(dtype));
    }
  }
}

}  // namespace

TensorState::TensorState(const Mesh& on, const Shape& shape, const Layout& layout, DType dtype,
                         Device device, const Ghosts& given_ghosts)
    : mesh(on),
      distribution(Access::state(on).shape, on.ranks(), shape, layout),
      box(distribution.box_of(rank())),
      count(distribution.count_of(rank())),
      strides(strides_of(box.shape)),
      memory(nullptr, 0, dtype, device),
      ghosts(resolve_ghosts(given_ghosts, shape)),
      padded(memory),
      print(fingerprint(describe())) {
  check_view(memory, "tensor");
  check_tensor_dtype(dtype, "the tensor");
  static_cast<void>(environment().device(device));
  check_partial(distribution.layout(), dtype);
}

void TensorState::lay_on(const LocalArray& array) {
  constexpr std::string_view kRole = "memory of a tensor";
  check_view(array.data, kRole);
  environment().check_place(array.data, kRole);
  if (!array.strides.empty() && array.strides.size() != box.shape.size()) {
    refuse("the memory has {}, but the tensor has {}", counted(array.strides.size(), "stride"),
           counted(box.shape.size(), "dimension"));
  }
  if (count == 0) return;
  const Shape whole = with_ghosts(box.shape, ghosts);
  strides = array.strides.empty() ? strides_of(whole) : array.strides;
  const auto held = static_cast<std::int64_t>(array.data.count());
  const std::string ghost_cells =
      whole != box.shape
          ? fmt::format(", which is the part with the ghost widths [{}],", join(ghosts.width))
          : "";
  std::int64_t reach = 0;
  try {
    reach = reach_of(whole, strides);
  } catch (const Error& error) {
    if (whole == box.shape) throw;
    throw suffixed(error, fmt::format("that shape is the part with the ghost widths [{}]",
                                      join(ghosts.width)));
  }
  if (array.first < 0 || reach > held - array.first) {
    refuse(
        "the memory holds {} elements, but the shape [{}]{} with the strides [{}] takes {} from "
        "element {} on",
        held, join(whole), ghost_cells, join(strides), reach, array.first);
  }
  padded = array.data.slice(array.first, reach);
  for (std::size_t dim = 0; dim < strides.size(); ++dim)
    ghosts_before += ghosts.width[dim] * strides[dim];
  memory = padded.slice(ghosts_before, reach - (2 * ghosts_before));
}

kernels::Placing TensorState::placing_of(const Box& part) const {
  kernels::Placing placing{.strides = strides};
  for (std::size_t dim = 0; dim < strides.size(); ++dim) {
    placing.start += (part.offset[dim] - box.offset[dim]) * strides[dim];
  }
  return placing;
}

std::string TensorState::describe_form() const {
  return fmt::format(
      "{} [{}] on the {}, with the layout {} and the strides [{}], on the mesh {} of {}",
      name_of(memory.dtype()), join(distribution.shape()),
      memory.device() == Device::host ? "host" : "GPU", to_string(distribution.layout()),
      join(strides), describe_axes(mesh.axes()), describe_ranks(mesh.ranks()));
}

std::string TensorState::describe() const {
  return fmt::format("{}\n{} in {} memory", distribution.describe(), name_of(memory.dtype()),
                     name_of(memory.device()));
}

}  // namespace meshard::detail
