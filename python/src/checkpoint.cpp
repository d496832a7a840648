#include "state_dict.hpp"

namespace meshard::python {
namespace {

using Path = std::filesystem::path;
using NameList = std::vector<std::string>;
using Rename = nb::typed<nb::callable, std::optional<std::string>(std::string)>;
using Filter = nb::typed<nb::callable, bool(std::string)>;

void bind_options(nb::module_& module) {
  nb::class_<Mapping>(module, "Mapping",
                      "How tensors of a state relate to tensors in files that are laid out "
                      "differently. A load applies it, and a save undoes it.")
      .def(nb::init<NameList, NameList, int, Shape, std::int64_t, bool, std::optional<std::int64_t>,
                    std::string, bool>(),
           "state"_a, "stored"_a = NameList(), nb::kw_only(), "dim"_a = 0, "sizes"_a = Shape(),
           "groups"_a = 1, "transpose"_a = false, "unpadded_size"_a = nb::none(), "section"_a = "",
           "is_optional"_a = false);

  nb::class_<SaveOptions>(module, "SaveOptions")
      .def(nb::new_([](const std::map<std::string, nb::bytes>& files,
                       const std::map<std::string, DTypeArgument>& narrow,
                       const std::vector<Mapping>& mappings,
                       std::optional<std::uint64_t> file_bytes) {
             SaveOptions options{.mappings = mappings};
             options.file_bytes = file_bytes.value_or(options.file_bytes);
             for (const auto& [name, bytes] : files)
               options.files[name] = {bytes.c_str(), bytes.size()};
             for (const auto& [section, dtype] : narrow)
               options.narrow.push_back({.section = section, .dtype = dtype_from(dtype)});
             return options;
           }),
           "files"_a, "narrow"_a, "mappings"_a, "file_bytes"_a.none());

  nb::class_<LoadOptions>(module, "LoadOptions")
      .def(nb::new_([](bool strict, const std::optional<Rename>& rename,
                       const std::optional<Filter>& filter, const std::vector<Mapping>& mappings,
                       bool verify_first) {
             LoadOptions options{
                 .strict = strict, .verify_first = verify_first, .mappings = mappings};
             if (rename)
               options.rename = Callback<std::optional<std::string>(std::string_view)>(*rename);
             if (filter) options.filter = Callback<bool(std::string_view)>(*filter);
             return options;
           }),
           "strict"_a, "rename"_a.none(), "filter"_a.none(), "mappings"_a, "verify_first"_a);
}

void bind_results(nb::module_& module) {
  nb::class_<LoadReport>(module, "LoadReport",
                         "The names that a load without `strict` passed over.")
      .def_ro("missing", &LoadReport::missing, "In the state only. These were left as they were.")
      .def_ro("unexpected", &LoadReport::unexpected, "In the files only.");

  nb::class_<TensorInfo>(module, "TensorInfo", "A stored tensor.")
      .def_ro("section", &TensorInfo::section)
      .def_ro("name", &TensorInfo::name)
      .def_prop_ro("shape", [](const TensorInfo& self) { return as_tuple(self.shape); })
      .def_prop_ro("dtype",
                   [](const TensorInfo& self) {
                     return self.dtype ? std::string(python_name(*self.dtype)) : self.dtype_name;
                   })
      .def("__repr__", [](const TensorInfo& self) {
        return fmt::format("<meshard.TensorInfo {}/{} [{}]>", self.section, self.name,
                           detail::join(self.shape));
      });

  nb::class_<Bound<PendingSave>>(module, "PendingSave",
                                 "A save in the background. Dropping it does not stop the save.")
      .def("wait", released(&PendingSave::wait),
           "Collective. Return once the checkpoint is committed, or raise why it is not.");
}

void bind_series(nb::module_& module) {
  nb::class_<Series>(module, "Series")
      .def(nb::new_([](const Path& folder, std::optional<int> keep) {
             return Series(folder, {.keep = keep});
           }),
           "folder"_a, "keep"_a.none())
      .def("path_of", &Series::path_of)
      .def(
          "resume",
          [](const Series& self, const PyStateDict& state, const LoadOptions& options) {
            return self.resume(state->state, options);
          },
          NoGil())
      .def(
          "save",
          [](const Series& self, const PyStateDict& state, std::int64_t step,
             const SaveOptions& options) { self.save(state->state, step, options); },
          NoGil())
      .def("save_async", [](const Series& self, const PyStateDict& state, std::int64_t step,
                            const SaveOptions& options) {
        return state.derive([&] { return self.save_async(state->state, step, options); });
      });
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  bind_options(module);
  bind_results(module);
  bind_series(module);
  module.def(
      "save",
      [](const PyStateDict& state, const Path& path, const SaveOptions& options) {
        save(state->state, path, options);
      },
      NoGil());
  module.def("save_async",
             [](const PyStateDict& state, const Path& path, const SaveOptions& options) {
               return state.derive([&] { return save_async(state->state, path, options); });
             });
  module.def(
      "load",
      [](const PyStateDict& state, const Path& path, const LoadOptions& options) {
        return load(state->state, path, options);
      },
      NoGil());
  module.def(
      "list_tensors",
      [](const Path& path, const std::optional<PyGroup>& group) {
        return without_gil(
            [&] { return group ? list_tensors(**group, path) : list_tensors(path); });
      },
      "path"_a, "group"_a = nb::none(),
      "What a checkpoint holds, from its headers alone. With a group, the call is collective and "
      "only its first rank opens files.");
}

}  // namespace meshard::python
