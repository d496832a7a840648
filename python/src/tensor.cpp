#include "array.hpp"
#include "bindings.hpp"
#include "core/access.hpp"
#include "layout/boxes.hpp"

namespace meshard::python {
namespace {

using TensorClass = nb::class_<PyTensor>;
using PartialAxes = std::optional<std::map<std::string, OpArgument>>;

template <class T>
using OneOrEach = std::variant<T, std::vector<T>>;

template <class T>
std::vector<T> as_list(const OneOrEach<T>& given) {
  return given.index() == 0 ? std::vector<T>(1, std::get<0>(given)) : std::get<1>(given);
}

Layout layout_from(const std::optional<std::string>& split, const PartialAxes& partial) {
  Layout layout = split ? Layout(parse_split(*split)) : Layout();
  if (!partial) return layout;
  for (const auto& [axis, op] : *partial) layout = layout.with_partial(axis, op_from(op));
  return layout;
}

/// A tensor's calls run on CUDA's legacy default stream, so work on another stream must be done.
void finish_work_on(const Array& array, const PyContext& context) {
  if (const Stream stream = context.wrap_stream(array.stream()))
    without_gil([&] { stream.synchronize(); });
}

PyTensor wrap_array(const PyMesh& mesh, const Shape& shape, const std::optional<std::string>& split,
                    const ArrayArgument& memory, const PartialAxes& partial,
                    const std::optional<Ghosts>& ghosts) {
  const auto array = share_from_python(Array(memory, Array::Use::write, "the array"));
  array->hold_storage();
  finish_work_on(*array, *mesh.context);
  LocalArray local = array->strided();
  local.ghosts = ghosts.value_or(Ghosts());
  const std::vector<std::int64_t>& width = local.ghosts.width;
  if (width.size() == 1 || width.size() == local.shape.size()) {
    for (std::size_t dim = 0; dim < local.shape.size(); ++dim)
      local.shape[dim] -= 2 * width[width.size() == 1 ? 0 : dim];
  }
  const Layout layout = layout_from(split, partial);
  PyTensor tensor = mesh.derive([&] { return DistTensor::wrap(*mesh, shape, layout, local); });
  // The array must live while any copy of the handle does, also inside a StateDict or a halo plan.
  const auto& state = detail::Access::pointer(*tensor);
  const auto both =
      std::make_shared<std::pair<decltype(array), std::decay_t<decltype(state)>>>(array, state);
  *tensor = detail::Access::make<DistTensor>(std::decay_t<decltype(state)>(both, state.get()));
  return tensor;
}

PyView view_with_ghosts(const PyTensor& self) {
  Shape shape = self->box().shape;
  const View storage = self->storage_with_ghosts();
  for (std::size_t dim = 0; dim < shape.size() && storage.count() > 0; ++dim)
    shape[dim] += 2 * self->ghosts().width[dim];
  return PyView(storage, self).with_shape(shape, self->strides());
}

void bind_descriptions(nb::module_& module) {
  nb::class_<Box>(module, "Box", "A rectangular part of a tensor.")
      .def(nb::init<Shape, Shape>(), "offset"_a, "shape"_a)
      .def_prop_ro("offset", [](const Box& self) { return as_tuple(self.offset); })
      .def_prop_ro("shape", [](const Box& self) { return as_tuple(self.shape); })
      .def_prop_ro(
          "slices",
          [](const Box& self) {
            nb::list slices;
            for (std::size_t dim = 0; dim < std::min(self.offset.size(), self.shape.size()); ++dim)
              slices.append(nb::slice(self.offset[dim], self.offset[dim] + self.shape[dim]));
            return nb::typed<nb::tuple, nb::slice, nb::ellipsis>(nb::tuple(slices));
          },
          "The index that takes this box out of the whole array.")
      .def("__repr__", [](const Box& self) {
        return fmt::format("Box(offset=[{}], shape=[{}])", detail::join(self.offset),
                           detail::join(self.shape));
      });
  nb::class_<Ghosts>(module, "Ghosts", "The ghost cells around each rank's part of a tensor.")
      .def(
          nb::new_([](const OneOrEach<std::int64_t>& width, const OneOrEach<bool>& periodic,
                      bool corners) { return Ghosts{as_list(width), as_list(periodic), corners}; }),
          "width"_a, nb::kw_only(), "periodic"_a = false, "corners"_a = false,
          "`width` and `periodic` have one value for all dimensions, or one for each. With "
          "`corners`, edges and corners are exchanged too.");
  module.def(
      "box_of",
      [](const PyMesh& mesh, const Shape& shape, const std::optional<std::string>& split,
         int rank) { return box_of(*mesh, shape, layout_from(split, std::nullopt), rank); },
      "mesh"_a, "shape"_a, "split"_a.none(), "rank"_a,
      "The part of a tensor that a context rank would hold.");
  module.def("boxes_of_range", [](const Shape& shape, std::int64_t offset, std::int64_t count) {
    return detail::boxes_of_range(shape, {offset, count});
  });
}

void bind_memory(TensorClass& tensor) {
  tensor
      .def(nb::new_([](const PyMesh& mesh, const Shape& shape, const DTypeArgument& dtype,
                       const std::optional<std::string>& split, const PartialAxes& partial,
                       const std::optional<Ghosts>& ghosts, const DeviceArgument& device) {
             const DType type = dtype_from(dtype);
             const Layout layout = layout_from(split, partial);
             const TensorOptions options{unless_none(device, device_from),
                                         ghosts.value_or(Ghosts())};
             return mesh.derive([&] { return DistTensor(*mesh, shape, type, layout, options); });
           }),
           "mesh"_a, "shape"_a, "dtype"_a, "split"_a = nb::none(), nb::kw_only(),
           "partial"_a = nb::none(), "ghosts"_a = nb::none(), "device"_a = nb::none(),
           "Collective. A tensor of zeros. `split` names the axes that cut each dimension, as in "
           "\"x,-\". `partial` maps the axes whose ranks each hold a term to their op.")
      .def_static("wrap", &wrap_array, "mesh"_a, "shape"_a, "split"_a.none(), "array"_a,
                  nb::kw_only(), "partial"_a = nb::none(), "ghosts"_a = nb::none(),
                  "Collective. A tensor whose part on this rank is your array, which includes the "
                  "ghost cells and may have strides.")
      .def_prop_ro("mesh", [](const PyTensor& self) { return PyMesh(self->mesh(), self.context); })
      .def_prop_ro("shape", [](const PyTensor& self) { return as_tuple(self->shape()); })
      .def_prop_ro("dtype", [](const PyTensor& self) { return python_name(self->dtype()); })
      .def_prop_ro("device", [](const PyTensor& self) { return python_name(self->device()); })
      .def_prop_ro(
          "box", [](const PyTensor& self) { return self->box(); },
          "Where this rank's part lies in the whole tensor.")
      .def("box_of", released(&DistTensor::box_of), "rank"_a, "The part of a context rank.")
      .def_prop_ro(
          "local",
          [](const PyTensor& self) {
            return PyView(self->storage(), self).with_shape(self->box().shape, self->strides());
          },
          "This rank's part, without its ghost cells.")
      .def_prop_ro("local_with_ghosts", &view_with_ghosts)
      .def("__repr__", [](const PyTensor& self) {
        return fmt::format("<meshard.DistTensor [{}] of {}, {}>", detail::join(self->shape()),
                           python_name(self->dtype()), to_string(self->layout()));
      });
  tensor
      .def(
          "fill_uniform",
          [](const PyTensor& self, std::uint64_t seed, double low, double high) {
            self->fill_uniform(seed, low, high);
          },
          "seed"_a, "low"_a = 0.0, "high"_a = 1.0, NoGil(),
          "Random numbers that are the same on any mesh.")
      .def(
          "fill_normal",
          [](const PyTensor& self, std::uint64_t seed, double mean, double deviation) {
            self->fill_normal(seed, mean, deviation);
          },
          "seed"_a, "mean"_a = 0.0, "deviation"_a = 1.0, NoGil(),
          "Random numbers that are the same on any mesh.");
}

/// Calls `body(view, caller)` without the GIL.
template <class Body>
void with_whole(const PyTensor& tensor, nb::handle whole, Array::Use use, const Body& body) {
  const Array array(whole, use, "the whole array");
  const View view = array.view();
  if (array && view.count() == static_cast<std::size_t>(element_count(tensor->shape())) &&
      array.shape().size() > 1 && array.shape() != tensor->shape()) {
    detail::refuse("the whole array has the shape [{}], but the tensor has [{}]",
                   detail::join(array.shape()), detail::join(tensor->shape()));
  }
  finish_work_on(array, *tensor.context);
  const Caller caller = python_caller();
  without_gil([&] { body(view, caller); });
}

void bind_transfers(TensorClass& tensor) {
  tensor
      .def(
          "scatter",
          [](const PyTensor& self, const ArrayArgument& whole, int root) {
            with_whole(self, whole, Array::Use::read,
                       [&](View view, Caller caller) { self->scatter(view, root, caller); });
          },
          "whole"_a.none(), nb::kw_only(), "root"_a,
          "Collective. Take the value from the root's array. Other ranks may pass None.")
      .def(
          "gather",
          [](const PyTensor& self, const ArrayArgument& whole, int root) {
            with_whole(self, whole, Array::Use::write,
                       [&](View view, Caller caller) { self->gather(view, root, caller); });
          },
          "whole"_a.none(), nb::kw_only(), "root"_a,
          "Collective. Write the value to the root's array. Other ranks may pass None.")
      .def(
          "all_gather",
          [](const PyTensor& self, const ArrayArgument& whole) {
            with_whole(self, whole, Array::Use::write,
                       [&](View view, Caller caller) { self->all_gather(view, caller); });
          },
          "whole"_a, "Collective. Write the value to every rank's array.")
      .def(
          "redistribute",
          [](const PyTensor& self, const std::optional<std::string>& split,
             const PartialAxes& partial, const DTypeArgument& dtype,
             const std::optional<PyMesh>& mesh) {
            const Layout layout = layout_from(split, partial);
            const TargetOptions options{unless_none(dtype, dtype_from), mesh ? **mesh : Mesh()};
            const Caller caller = python_caller();
            return self.derive([&] { return self->redistribute(layout, options, caller); });
          },
          "split"_a.none(), nb::kw_only(), "partial"_a = nb::none(), "dtype"_a = nb::none(),
          "mesh"_a = nb::none(), "Collective. A new tensor with this one's value.")
      .def(
          "copy_from",
          [](const PyTensor& self, const PyTensor& source) {
            const Caller caller = python_caller();
            without_gil([&] { self->copy_from(*source, caller); });
          },
          "source"_a, "Collective. Take the value of a tensor with any mesh and layout.")
      .def("fill_ghosts", traced(&DistTensor::fill_ghosts),
           "Collective. Give each ghost cell the value of the element that it stands for.")
      .def("add_ghosts", traced(&DistTensor::add_ghosts),
           "Collective. Add each ghost cell to the element that it stands for.");
}

void bind_statistics(TensorClass& tensor) {
  const auto extreme = [](StatisticValue (DistTensor::*method)(Caller) const) {
    return [find = traced(method)](const PyTensor& self) {
      const StatisticValue found = find(self);
      return std::pair(found.value, as_tuple(found.place));
    };
  };
  tensor.def("sum", traced(&DistTensor::sum), "Collective, with the same bits on any mesh.")
      .def("mean", traced(&DistTensor::mean), "Collective, with the same bits on any mesh.")
      .def(
          "dot",
          [](const PyTensor& self, const PyTensor& other) {
            const Caller caller = python_caller();
            return without_gil([&] { return self->dot(*other, caller); });
          },
          "other"_a, "Collective, with the same bits on any mesh.")
      .def(
          "norm",
          [](const PyTensor& self, const NormArgument& kind) {
            const Norm norm = norm_from(kind);
            const Caller caller = python_caller();
            return without_gil([&] { return self->norm(norm, caller); });
          },
          "kind"_a = "two", "Collective, with the same bits on any mesh.")
      .def("min", extreme(&DistTensor::min), "Collective. The least value, and its first index.")
      .def("max", extreme(&DistTensor::max), "Collective. The largest value, and its first index.");
}

void bind_halo_exchange(nb::module_& module) {
  using PyHalo = Bound<HaloExchange>;
  using FieldList = std::vector<PyTensor>;
  const auto handles_of = [](const FieldList& fields) {
    if (fields.empty()) detail::refuse("a halo exchange needs at least one tensor");
    std::vector<DistTensor> handles;
    for (const PyTensor& field : fields) handles.push_back(*field);
    return handles;
  };
  const auto run = [=](void (HaloExchange::*method)(Fields, const CallOptions&, Caller) const) {
    return [=](const PyHalo& self, const FieldList& fields) {
      const Caller caller = python_caller();
      without_gil([&] {
        const std::vector<DistTensor> handles = handles_of(fields);
        (*self.*method)(handles, {}, caller);
      });
    };
  };
  nb::class_<PyHalo>(module, "HaloExchange",
                     "The plan for exchanging the ghost cells of several tensors, in one message "
                     "for each neighbor. All its calls are collective.")
      .def(nb::new_([=](const FieldList& fields) {
             const std::vector<DistTensor> handles = handles_of(fields);
             return fields[0].derive([&] { return HaloExchange(handles); });
           }),
           "fields"_a)
      .def("fill", run(&HaloExchange::fill), "fields"_a, "As `DistTensor.fill_ghosts`.")
      .def("add", run(&HaloExchange::add), "fields"_a, "As `DistTensor.add_ghosts`.")
      .def("begin_fill", run(&HaloExchange::begin_fill), "fields"_a,
           "The first half of `fill`. Until `finish`, all but the ghost cells may be used.")
      .def("begin_add", run(&HaloExchange::begin_add), "fields"_a, "The first half of `add`.")
      .def(
          "finish",
          [](const PyHalo& self) {
            const Caller caller = python_caller();
            without_gil([&] { self->finish({}, caller); });
          },
          "The second half, which writes what the neighbors have sent.")
      .def_prop_ro("neighbors", [](const PyHalo& self) { return self->neighbors(); });
}

}  // namespace

void bind_tensor(nb::module_& module) {
  bind_descriptions(module);
  TensorClass tensor(module, "DistTensor",
                     "A tensor of up to 8 dimensions, spread over a mesh. Its calls block, and its "
                     "roots are ranks of the context.");
  bind_memory(tensor);
  bind_transfers(tensor);
  bind_statistics(tensor);
  bind_halo_exchange(module);
}

}  // namespace meshard::python
