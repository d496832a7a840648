#include "state_dict.hpp"

#include <deque>

#include "array.hpp"

namespace meshard::python {
namespace {

/// A save or load runs on CUDA's legacy default stream, so work on another stream must be done.
View settled_view(const Array& array, const PyContext& context) {
  if (const Stream stream = context.wrap_stream(array.stream()))
    without_gil([&] { stream.synchronize(); });
  return array.view();
}

/// Calls a Python object that follows the protocol meshard.Stateful.
class PythonStateful final : public Stateful {
 public:
  PythonStateful(nb::object owner, ContextPointer context)
      : python_(share_from_python(Held{std::move(owner), {}})), context_(std::move(context)) {}

  std::vector<StateEntry> state_entries() override {
    return with_gil([this] { return list_entries(); });
  }

  std::vector<StateEntry> list_entries() {
    python_->arrays.clear();
    const Array::Use use = std::exchange(is_loading_, false) ? Array::Use::write : Array::Use::read;
    std::vector<StateEntry> entries;
    for (const nb::handle entry : python_->owner.attr("state_entries")()) {
      const Array& array = python_->arrays.emplace_back(entry.attr("data"), use, "a state's array");
      entries.push_back({.name = nb::cast<std::string>(entry.attr("name")),
                         .shape = nb::cast<Shape>(entry.attr("shape")),
                         .boxes = nb::cast<std::vector<Box>>(entry.attr("boxes")),
                         .data = settled_view(array, *context_),
                         .aliases = nb::cast<std::vector<std::string>>(entry.attr("aliases")),
                         .is_trained = nb::cast<bool>(entry.attr("is_trained"))});
    }
    return entries;
  }

  void prepare_entries(const std::function<bool(const std::string&)>& is_stored) override {
    // Python might keep the function beyond this call.
    const auto shared = std::make_shared<std::function<bool(const std::string&)>>(is_stored);
    const auto ask = [weak = std::weak_ptr(shared)](const std::string& name) {
      const auto alive = weak.lock();
      if (!alive) detail::fail(ErrorCode::misuse, "is_stored was called after prepare_entries");
      return (*alive)(name);
    };
    with_gil([&] { python_->owner.attr("prepare_entries")(nb::cpp_function(ask)); });
    is_loading_ = true;
  }

  void after_load() override {
    with_gil([this] { python_->owner.attr("after_load")(); });
  }

 private:
  struct Held {
    nb::object owner;
    std::deque<Array> arrays;  ///< Those of the latest entries.
  };

  std::shared_ptr<Held> python_;
  ContextPointer context_;
  bool is_loading_ = false;
};

void add_owner(const PyStateDict& self, const std::string& section, nb::object python_owner) {
  const auto owner = std::make_shared<PythonStateful>(std::move(python_owner), self.context);
  self->state.add(section, *owner);
  self->owners.push_back(owner);
}

void add_rows(const PyStateDict& self, const std::string& section, const std::string& name,
              nb::callable get, nb::callable resize) {
  const Array first(get(), Array::Use::read, "the array of rows");
  const Shape shape = first.shape();
  if (shape.empty() || first.view().dtype() == DType::bytes)
    detail::refuse("the rows \"{}\" must be an array of numbers with at least one dimension", name);

  struct Held {
    nb::callable get;
    nb::callable resize;
    std::optional<Array> latest;
  };
  const auto held = share_from_python(Held{std::move(get), std::move(resize), std::nullopt});
  const Shape row_shape(shape.begin() + 1, shape.end());
  const auto get_rows = [held, name, row_shape, context = self.context] {
    return with_gil([&] {
      const Array& array =
          held->latest.emplace(held->get(), Array::Use::write, "the array of rows");
      if (const Shape now = array.shape();
          now.empty() || !std::ranges::equal(std::span(now).subspan(1), row_shape))
        detail::refuse("the rows \"{}\" had the shape [{}] when they were added", name,
                       detail::join(row_shape));
      return settled_view(array, *context);
    });
  };
  const auto resize_rows = [held](std::int64_t count) {
    with_gil([&] {
      held->latest.reset();
      held->resize(count);
    });
  };
  self->state.add_rows(section, name, Rows{first.view().dtype(), row_shape, get_rows, resize_rows});
}

nb::bytes as_python(const Bytes& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

void add_extra(const PyStateDict& self, const std::string& section, const std::string& owner,
               nb::callable get, nb::callable set, bool per_rank,
               std::optional<nb::callable> set_all) {
  ExtraState extra{.get = {}, .set = {}, .per_rank = per_rank};
  extra.get = [owner, function = share_from_python(std::move(get))] {
    return with_gil([&] {
      const nb::object result = (*function)();
      nb::bytes bytes;
      if (!nb::try_cast(result, bytes)) {
        detail::refuse("the extra state of \"{}\" is a {}, but must be bytes", owner,
                       nb::inst_name(result).c_str());
      }
      const auto* const first = static_cast<const std::byte*>(bytes.data());
      return Bytes(first, first + bytes.size());
    });
  };
  extra.set = [function = share_from_python(std::move(set))](const Bytes& bytes) {
    with_gil([&] { (*function)(as_python(bytes)); });
  };
  if (set_all) {
    extra.set_all = [function =
                         share_from_python(std::move(*set_all))](const std::map<int, Bytes>& all) {
      with_gil([&] {
        const nb::dict by_rank;
        for (const auto& [rank, bytes] : all) by_rank[nb::int_(rank)] = as_python(bytes);
        (*function)(by_rank);
      });
    };
  }
  self->state.add_extra(section, owner, std::move(extra));
}

}  // namespace

void bind_state_dict(nb::module_& module) {
  nb::class_<PyStateDict>(module, "StateDict")
      .def(
          "__init__",
          [](PyStateDict* self, const PyGroup& group) {
            new (self) PyStateDict(OwningStateDict(*group), group.context);
          },
          "group"_a)
      .def("_add_tensor",
           [](const PyStateDict& self, const std::string& section, const std::string& name,
              const PyTensor& tensor) { self->state.add(section, name, std::as_const(*tensor)); })
      .def("_add_owner", &add_owner)
      .def("_add_rows", &add_rows)
      .def("_add_extra", &add_extra, "section"_a, "owner"_a, "get"_a, "set"_a, "per_rank"_a,
           "set_all"_a.none());
}

}  // namespace meshard::python
