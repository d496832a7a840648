#include "bindings.hpp"

namespace meshard::python {
namespace {

/// A dict keeps the order of the axes, which a std::map would lose.
using AxisSizes = nb::typed<nb::dict, std::string, int>;

std::vector<Axis> axes_from(const AxisSizes& sizes) {
  std::vector<Axis> axes;
  for (const auto [name, size] : sizes) {
    Axis& axis = axes.emplace_back();
    if (!nb::try_cast(name, axis.name) || !nb::try_cast(size, axis.size)) {
      detail::refuse("the axes are {}, but must map names to whole numbers",
                     nb::repr(sizes).c_str());
    }
  }
  return axes;
}

AxisSizes as_dict(const std::vector<Axis>& axes) {
  AxisSizes sizes;
  for (const Axis& axis : axes) sizes[axis.name.c_str()] = axis.size;
  return sizes;
}

using Names = std::variant<std::string, std::vector<std::string>>;

AxisNames names_from(const Names& names) {
  return std::visit([](const auto& given) { return AxisNames(given); }, names);
}

}  // namespace

void bind_mesh(nb::module_& module) {
  nb::class_<PyMesh>(module, "Mesh",
                     "Ranks laid out on named axes, row-major: the last axis varies fastest.")
      .def(nb::new_([](const ContextHandle& context, const AxisSizes& sizes,
                       const std::optional<std::vector<int>>& ranks) {
             const std::vector<Axis> axes = axes_from(sizes);
             const MeshOptions options{.ranks = ranks.value_or(std::vector<int>())};
             return context.derive([&](const Context& open) { return Mesh(open, axes, options); });
           }),
           "context"_a, "axes"_a, nb::kw_only(), "ranks"_a = nb::none(),
           "Collective over the context. One size may be -1, for whatever the others leave. "
           "`ranks` lists the context rank at each position; by default all, in order.")
      .def_prop_ro(
          "axes", [](const PyMesh& self) { return as_dict(self->axes()); },
          "The size of each axis.")
      .def_prop_ro("ranks", [](const PyMesh& self) { return self->ranks(); })
      .def_prop_ro("size", [](const PyMesh& self) { return self->size(); })
      .def("coordinate", released(&Mesh::coordinate), "axis"_a, "This rank's place along an axis.")
      .def(
          "neighbor",
          [](const PyMesh& self, std::string_view axis, int steps, bool periodic) {
            const int rank = self->neighbor(axis, steps, periodic);
            return rank != kNobody ? std::optional(rank) : std::nullopt;
          },
          "axis"_a, "steps"_a, nb::kw_only(), "periodic"_a = false,
          "The context rank that lies `steps` further along an axis, or None past its end.")
      .def(
          "group",
          [](const PyMesh& self, const Names& axes) {
            return self.derive([&] { return self->group(names_from(axes)); });
          },
          "axes"_a,
          "The ranks that differ from this one only along these axes. The first request for "
          "several axes is collective.")
      .def(
          "submesh",
          [](const PyMesh& self, const Names& axes) {
            return self.derive([&] { return self->submesh(names_from(axes)); });
          },
          "axes"_a, "The slice through this rank that keeps only these axes.")
      .def(
          "at",
          [](const PyMesh& self, std::string_view axis, int coordinate) {
            return self.derive([&] { return self->at(axis, coordinate); });
          },
          "axis"_a, "coordinate"_a, "The slice at one coordinate of an axis, without that axis.")
      .def("__repr__", [](const PyMesh& self) {
        return fmt::format("<meshard.Mesh {}>", nb::repr(as_dict(self->axes())).c_str());
      });

  module.def(
      "choose_grid",
      [](const AxisSizes& axes, const Shape& shape, int ranks) {
        return as_dict(choose_grid(axes_from(axes), shape, ranks));
      },
      "axes"_a, "shape"_a, "ranks"_a,
      "Take an axis for each dimension of a tensor, and choose the sizes that are -1 so that the "
      "cuts have the least surface.");
}

}  // namespace meshard::python
