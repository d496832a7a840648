// The module meshard._core, and its exception.

#include "bindings.hpp"

namespace meshard::python {
namespace {

PyObject* error_class = nullptr;

// A path in a message may hold any bytes.
nb::object as_text(std::string_view text) {
  // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): the length follows.
  return nb::steal(PyUnicode_DecodeUTF8(text.data(), std::ssize(text), "backslashreplace"));
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    try {
      if (!restore_interruption()) PyErr_SetObject(error_class, exception_for(error).ptr());
    } catch (nb::python_error& raised) {
      // A signal's handler has run while the exception was being made.
      raised.restore();
    }
  }
}

}  // namespace

nb::object exception_for(const Error& error) {
  return nb::handle(error_class)(as_text(error.what()), name_of(error.code()),
                                 as_text(error.flight_record()));
}

}  // namespace meshard::python

// NOLINTNEXTLINE(*-avoid-c-arrays,misc-use-anonymous-namespace,performance-unnecessary-value-param)
NB_MODULE(_core, module) {
  using namespace meshard::python;  // NOLINT(google-build-using-namespace)
  // Handles that are alive when Python ends are left to the end of their context.
  nb::set_leak_warnings(false);
  set_main_thread(nb::cast<unsigned long>(
      nb::module_::import_("threading").attr("main_thread")().attr("ident")));
  nb::register_exception_translator(translate);
  module.def("set_error_class", [](nb::type_object type) { error_class = type.release().ptr(); });
  module.def("skip_frames_in", &skip_frames_in, "folder"_a);
  module.attr("version") = meshard_version();

  bind_process(module);
  bind_view(module);
  bind_request(module);
  bind_group(module);
  bind_context(module);
  bind_mesh(module);
  bind_tensor(module);
  bind_state_dict(module);
  bind_checkpoint(module);
  bind_fsdp(module);
  bind_optimizer(module);
}
