#include "comm/api/cuda_streams.hpp"
#include "process.hpp"

namespace meshard::python {
namespace {

void close_context(const ContextHandle& self) {
  if (self.context->has_ended()) return;
  const std::shared_ptr<Context> open = self.context->get();
  without_gil([&] {
    announce_departure(*open, "it has closed its context");
    open->close();
  });
  end_context(*self.context);
}

void fail_context(const ContextHandle& self, const std::string& message) {
  if (self.context->has_ended()) return;
  const std::shared_ptr<Context> open = self.context->get();
  without_gil([&] { open->fail(Error(ErrorCode::cancelled, message)); });
  end_context(*self.context);
}

}  // namespace

std::shared_ptr<Context> PyContext::get() const {
  if (!context_) detail::fail(ErrorCode::misuse, "the context has ended");
  return context_;
}

Stream PyContext::wrap_stream(void* cuda_stream) const {
  if (cuda_stream == nullptr) return {};
  const std::shared_ptr<Context> open = get();
  return without_gil([&] { return detail::wrap_cuda_stream(*open, cuda_stream, "Python's"); });
}

void bind_context(nb::module_& module) {
  nb::class_<ContextHandle>(module, "Context")
      .def(
          "__init__",
          [](ContextHandle* self, std::optional<MPI_Fint> comm, const DeviceArgument& device,
             std::optional<int> gpu, std::optional<double> timeout,
             std::optional<double> end_timeout, const std::string& name) {
            ContextOptions options{.device = device_from(device), .gpu = gpu, .name = name};
            options.timeout = seconds(timeout).value_or(options.timeout);
            options.end_timeout = seconds(end_timeout);
            new (self) ContextHandle{open_context(comm, options)};
          },
          "comm"_a.none(), "device"_a, "gpu"_a.none(), "timeout"_a.none(), "end_timeout"_a.none(),
          "name"_a)
      .def_prop_ro("name", [](const ContextHandle& self) { return self->name(); })
      .def_prop_ro("rank", [](const ContextHandle& self) { return self->rank(); })
      .def_prop_ro("size", [](const ContextHandle& self) { return self->size(); })
      .def_prop_ro(
          "local_rank", [](const ContextHandle& self) { return self->local_rank(); },
          "This rank's place among the ranks of its node.")
      .def_prop_ro("local_size", [](const ContextHandle& self) { return self->local_size(); })
      .def_prop_ro("node_count", [](const ContextHandle& self) { return self->node_count(); })
      .def_prop_ro("device", [](const ContextHandle& self) { return python_name(self->device()); })
      .def_prop_ro(
          "gpu", [](const ContextHandle& self) { return self->gpu(); },
          "This rank's GPU, as CUDA counts them, or None.")
      .def_prop_ro("has_ended", [](const ContextHandle& self) { return self.context->has_ended(); })
      .def_prop_ro(
          "world",
          [](const ContextHandle& self) { return self.derive(std::mem_fn(&Context::world)); },
          "The group of all ranks.")
      .def(
          "make_group",
          [](const ContextHandle& self, const std::vector<int>& ranks, const std::string& name,
             std::optional<double> timeout) {
            return self.derive([&](const Context& open) {
              return open.make_group(ranks, {name, seconds(timeout)});
            });
          },
          "ranks"_a, nb::kw_only(), "name"_a = "", "timeout"_a = nb::none(),
          "A new group of these ranks, in this order. Collective over them alone.")
      .def(
          "flight_record",
          [](const ContextHandle& self) {
            const std::shared_ptr<Context> open = self.context->get();
            return without_gil([&] { return open->flight_record(); });
          },
          "This rank's last few hundred operations, a line each.")
      .def("close", &close_context,
           "Collective. End the context, and raise the error of a failed group or save.")
      .def("fail", &fail_context, "message"_a,
           "End the context on this rank at once. Its other ranks get an Error with this message.");
  module.def("free_mpi_comm", [](MPI_Fint handle) {
    MPI_Comm comm = MPI_Comm_f2c(handle);
    without_gil([&] { MPI_Comm_free(&comm); });
  });
}

}  // namespace meshard::python
