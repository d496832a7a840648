// The fused optimizers, for meshard.torch.

#include <nanobind/stl/array.h>
#include <nanobind/stl/set.h>

#include "bindings.hpp"

namespace meshard::python {
namespace {

using ParamList = std::vector<Bound<Param>>;

std::vector<Param> params_in(const ParamList& params) {
  if (params.empty()) detail::refuse("an optimizer's list of parameters is empty");
  std::vector<Param> handles;
  for (const Bound<Param>& param : params) handles.push_back(*param);
  return handles;
}

template <class Kind, class Options>
nb::class_<Bound<Kind>> bind_kind(nb::module_& module, const char* name) {
  using Self = Bound<Kind>;
  return nb::class_<Self>(module, name)
      .def("set_options",
           [](const Self& self, const ParamList& params, const Options& options) {
             const std::vector<Param> handles = params_in(params);
             const LeavePython left;
             for (const Param& param : handles)
               self->edit_options(param, [&](Options& own) { own = options; });
           })
      .def("step",
           [](const Self& self) {
             const Caller caller = python_caller();
             without_gil([&] { self->step(caller); });
           })
      .def("reserve",
           [](const Self& self, const std::set<std::string>& stored) {
             self->prepare_entries([&](const std::string& key) { return stored.contains(key); });
           })
      .def("state", [](const Self& self) {
        std::map<std::string, PyView> arrays;
        for (const StateEntry& entry : without_gil([&] { return self->state_entries(); }))
          arrays.emplace(entry.name, PyView(entry.data, self));
        return arrays;
      });
}

template <class Kind, class Options>
Bound<Kind> make_optimizer(const ParamList& params, const Options& options) {
  const std::vector<Param> handles = params_in(params);
  return params[0].derive([&] { return Kind(handles, options); });
}

/// `multiply` gets the three matrices, whether the first two are transposed, alpha and beta.
Bound<Muon> make_muon(const ParamList& params, const MuonOptions& options, nb::callable multiply,
                      const DTypeArgument& dtype) {
  const std::vector<Param> handles = params_in(params);
  const auto call = [function = share_from_python(std::move(multiply)),
                     gpu = params[0].context->gpu()](const MatrixProduct& product) {
    const auto matrix = [&](ConstView data, std::int64_t rows, std::int64_t columns, bool swaps) {
      return PyView(data, nullptr, gpu)
          .with_shape(swaps ? Shape{columns, rows} : Shape{rows, columns});
    };
    with_gil([&] {
      (*function)(matrix(product.left, product.rows, product.depth, product.transposes_left),
                  matrix(product.right, product.depth, product.columns, product.transposes_right),
                  matrix(product.output, product.rows, product.columns, false),
                  product.transposes_left, product.transposes_right, product.alpha, product.beta);
    });
  };
  const MatrixMultiplier multiplier{.multiply = call, .dtype = dtype_from(dtype)};
  return params[0].derive([&] { return Muon(handles, multiplier, options); });
}

}  // namespace

void bind_optimizer(nb::module_& module) {
  nb::class_<AdamWOptions>(module, "AdamWOptions")
      .def(nb::init<double, double, double, double, double>(), "learning_rate"_a, "beta1"_a,
           "beta2"_a, "epsilon"_a, "weight_decay"_a);
  nb::class_<SgdOptions>(module, "SgdOptions")
      .def(nb::init<double, double, double, double, bool>(), "learning_rate"_a, "momentum"_a,
           "dampening"_a, "weight_decay"_a, "nesterov"_a);
  nb::enum_<MuonScaling>(module, "MuonScaling")
      .value("ORIGINAL", MuonScaling::original)
      .value("MATCH_RMS_ADAMW", MuonScaling::match_rms_adamw);
  nb::class_<MuonOptions>(module, "MuonOptions")
      .def(
          nb::init<double, double, double, bool, MuonScaling, int, std::array<double, 3>, double>(),
          "learning_rate"_a, "weight_decay"_a, "momentum"_a, "nesterov"_a, "scaling"_a,
          "iterations"_a, "coefficients"_a, "epsilon"_a);

  bind_kind<AdamW, AdamWOptions>(module, "AdamW")
      .def(nb::new_(&make_optimizer<AdamW, AdamWOptions>), "params"_a, "options"_a);
  bind_kind<Sgd, SgdOptions>(module, "Sgd")
      .def(nb::new_(&make_optimizer<Sgd, SgdOptions>), "params"_a, "options"_a);
  bind_kind<Muon, MuonOptions>(module, "Muon")
      .def(nb::new_(&make_muon), "params"_a, "options"_a, "multiply"_a, "dtype"_a);
}

}  // namespace meshard::python
