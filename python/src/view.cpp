#include "array.hpp"
#include "bindings.hpp"

namespace meshard::python {
namespace {

int dlpack_device(const PyView& view) {
  return view.data.device() == Device::cuda ? nb::device::cuda::value : nb::device::cpu::value;
}

int dlpack_gpu(const PyView& view) { return view.data.device() == Device::cuda ? view.gpu : 0; }

template <class Library>
nb::object export_view(const PyView& view) {
  const std::vector<std::size_t> shape(view.shape.begin(), view.shape.end());
  return nb::ndarray<Library>(const_cast<void*>(view.data.data()), shape.size(), shape.data(),
                              nb::find(view), view.strides.empty() ? nullptr : view.strides.data(),
                              dlpack_dtype(view.data.dtype()), dlpack_device(view),
                              dlpack_gpu(view))
      .cast();
}

nb::object as_numpy(const PyView& view) {
  if (view.data.device() == Device::cuda)
    detail::refuse("this memory lies on a GPU; use torch.from_dlpack or cupy.from_dlpack");
  const DType dtype = view.data.dtype();
  if (dtype == DType::bf16 || dtype >= DType::f8_e4m3)
    detail::refuse("NumPy has no {}; use torch.from_dlpack", python_name(dtype));
  return export_view<nb::numpy>(view);
}

}  // namespace

void bind_view(nb::module_& module) {
  nb::class_<PyView>(module, "View",
                     "Memory that meshard owns. `numpy()`, `torch.from_dlpack` and "
                     "`cupy.from_dlpack` wrap it without a copy. Host memory lives as long as "
                     "those arrays do, but GPU memory ends with its context.")
      .def_prop_ro("shape", [](const PyView& self) { return as_tuple(self.shape); })
      .def_prop_ro("dtype", [](const PyView& self) { return python_name(self.data.dtype()); })
      .def_prop_ro("device", [](const PyView& self) { return python_name(self.data.device()); })
      .def("numpy", &as_numpy, nb::sig("def numpy(self) -> meshard.typing.Array"),
           "A NumPy array of this memory.")
      .def("__dlpack_device__",
           [](const PyView& self) { return std::pair(dlpack_device(self), dlpack_gpu(self)); })
      .def("__dlpack__", [](const PyView& self, const nb::kwargs& options) {
        // meshard's calls that return a View have finished their work on it, so no stream must
        // wait.
        options.attr("pop")("stream", nb::none());
        return export_view<nb::array_api>(self).attr("__dlpack__")(**options);
      });
}

}  // namespace meshard::python
