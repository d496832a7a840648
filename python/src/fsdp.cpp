// The FSDP scheduler, for meshard.torch.

#include "bindings.hpp"

namespace meshard::python {
namespace {

using PyFsdp = Bound<Fsdp>;
using PyUnit = Bound<Unit>;
using PyParam = Bound<Param>;
using PyPass = Bound<Pass>;

PyFsdp make_model(const PyMesh& mesh, const std::vector<std::string>& replicate,
                  std::optional<int> prefetch, bool offload, std::uintptr_t cuda_stream) {
  const FsdpOptions options{
      .replicate = replicate,
      .prefetch = prefetch,
      // NOLINTNEXTLINE(performance-no-int-to-ptr): PyTorch gives streams as integers.
      .stream = mesh.context->wrap_stream(reinterpret_cast<void*>(cuda_stream)),
      .offload = offload};
  return mesh.derive([&] { return Fsdp(*mesh, options); });
}

void bind_param(nb::module_& module) {
  const auto memory = [](View (Param::*method)() const) {
    return [get = released(method)](const PyParam& self) { return PyView(get(self), self); };
  };
  nb::class_<PyParam>(module, "Param")
      .def("set_trainable", released(&Param::set_trainable))
      .def("zero_grad", released(&Param::zero_grad))
      .def("shard", memory(&Param::shard))
      .def("shard_grad", memory(&Param::shard_grad));

  const auto part = [](auto method) {
    return [method](const PyPass& self, const PyParam& param) {
      return PyView(without_gil([&] { return (*self.*method)(*param); }), param)
          .with_shape(param->shape());
    };
  };
  nb::class_<PyPass>(module, "Pass")
      .def("value", part(&Pass::value))
      .def("grad", part(&Pass::grad))
      .def("grad_to_overwrite", part(&Pass::grad_to_overwrite));
}

void bind_unit(nb::module_& module) {
  const auto begin = [](Pass (Unit::*method)(Caller) const) {
    return [open = traced(method)](const PyUnit& self) { return PyPass(open(self), self.context); };
  };
  nb::class_<PyUnit>(module, "Unit")
      .def(
          "add",
          [](const PyUnit& self, const std::string& name, const Shape& shape,
             const DTypeArgument& stored, const DTypeArgument& gathered, bool trainable) {
            ParamOptions options{.precision = {.stored = dtype_from(stored)},
                                 .trainable = trainable};
            const DType kept = *options.precision.stored;
            if (kept == DType::f32 || kept == DType::bf16 || kept == DType::f16) {
              options.precision.param = dtype_from(gathered);
              // PyTorch wants a gradient in the dtype of its parameter.
              options.precision.reduce = kept;
            }
            return self.derive([&] { return self->add(name, shape, options); });
          },
          "name"_a, "shape"_a, "stored"_a, "gathered"_a, "trainable"_a)
      .def("uses", [](const PyUnit& self, const PyParam& param) { self->uses(*param); })
      .def("release", released(&Unit::release))
      .def("begin_forward", begin(&Unit::begin_forward))
      .def("end_forward", traced(&Unit::end_forward))
      .def("begin_backward", begin(&Unit::begin_backward))
      .def("end_backward", traced(&Unit::end_backward));
}

}  // namespace

void bind_fsdp(nb::module_& module) {
  bind_param(module);
  bind_unit(module);
  nb::enum_<GradSync>(module, "GradSync")
      .value("ALL", GradSync::all)
      .value("SHARDS", GradSync::shards)
      .value("NONE", GradSync::none);

  nb::class_<PyFsdp>(module, "Fsdp")
      .def(nb::new_(&make_model), "mesh"_a, "replicate"_a, "prefetch"_a.none(), "offload"_a,
           "cuda_stream"_a)
      .def(
          "add_unit",
          [](const PyFsdp& self, const std::string& name, bool reshards, bool within_node,
             bool encloses, int level) {
            return self.derive([&] {
              return self->add_unit(name, {.prefix = "",
                                           .reshard_after_forward = reshards,
                                           .reshard_within_node = within_node,
                                           .encloses = encloses,
                                           .level = level});
            });
          },
          "name"_a, "reshards"_a, "within_node"_a, "encloses"_a, "level"_a)
      .def("pieces",
           [](const PyFsdp& self) {
             std::vector<std::pair<std::int64_t, std::int64_t>> ranges;
             for (const PieceRange& piece : self->pieces())
               ranges.emplace_back(piece.offset, piece.count);
             return ranges;
           })
      .def("build", released(&Fsdp::build))
      .def("enable_local_accumulation", released(&Fsdp::enable_local_accumulation))
      .def("set_grad_sync", released(&Fsdp::set_grad_sync))
      .def("set_grad_divisor", released(&Fsdp::set_grad_divisor))
      .def("cancel_passes", released(&Fsdp::cancel_passes))
      .def("zero_grad", released(&Fsdp::zero_grad))
      .def("invalidate", released(&Fsdp::invalidate))
      .def("finish_backward", [](const PyFsdp& self) {
        const Caller caller = python_caller();
        without_gil([&] { self->finish_backward(caller); });
      });
}

}  // namespace meshard::python
