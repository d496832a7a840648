#include "comm/api/group_state.hpp"
#include "request.hpp"

namespace meshard::python {
namespace {

using CountList = std::vector<std::size_t>;
using GroupClass = nb::class_<PyGroup>;

Operands operands_of(nb::handle input, nb::handle output) {
  Operands operands{{input, Array::Use::read, "the input"},
                    {output, Array::Use::write, "the output"}};
  if (operands.input && operands.output &&
      operands.input.items().record_size() != operands.output.items().record_size()) {
    detail::refuse(
        "the input and the output are structured arrays of different dtypes, or only one is");
  }
  return operands;
}

/// One call of a group from Python, in its blocking or its non-blocking form.
template <bool kBlocks>
class GroupCall {
 public:
  GroupCall(const PyGroup& group, nb::handle input, nb::handle output)
      : group_(group),
        operands_(operands_of(input, output)),
        stream_(operands_.stream(*group.context)) {}

  /// For a call that works in place if it has no output.
  static GroupCall in_place(const PyGroup& group, nb::handle input, nb::handle output) {
    return output.is_none() ? GroupCall(group, nb::none(), input, /*is_in_place=*/true)
                            : GroupCall(group, input, output);
  }

  [[nodiscard]] const Array& in() const { return is_in_place_ ? out() : operands_.input; }
  [[nodiscard]] const Array& out() const { return operands_.output; }

  [[nodiscard]] CallOptions options() const { return {.stream = stream_}; }

  template <class Options>
  [[nodiscard]] Options reduction(nb::handle op, nb::handle order,
                                  std::optional<double> factor) const {
    return {.op = op_from(op), .stream = stream_, .order = order_from(order), .factor = factor};
  }

  template <class... Parameters, class... Arguments>
  auto run(void (Group::*blocking)(Parameters...) const,
           Request (Group::*nonblocking)(Parameters...) const, const Arguments&... arguments) {
    const Caller caller = python_caller();
    if constexpr (kBlocks) {
      const LeavePython left;
      (*group_.*blocking)(arguments..., caller);
      if (stream_) stream_.synchronize();
    } else {
      Request request = without_gil([&] { return (*group_.*nonblocking)(arguments..., caller); });
      return PyRequest(std::move(request), group_.context, std::move(operands_));
    }
  }

 private:
  GroupCall(const PyGroup& group, nb::handle input, nb::handle output, bool is_in_place)
      : GroupCall(group, input, output) {
    is_in_place_ = is_in_place;
  }

  const PyGroup& group_;
  Operands operands_;
  Stream stream_;
  bool is_in_place_ = false;
};

/// Binds a call under its name, or its non-blocking form under that name with an "i" in front.
template <bool kBlocks>
struct Form {
  template <class Function, class... Extra>
  void def(const std::string& name, const std::string& doc, Function function,
           const Extra&... extra) {
    const std::string text = kBlocks ? doc : fmt::format("Start `{}`, and return at once.", name);
    group.def(((kBlocks ? "" : "i") + name).c_str(), function, extra..., text.c_str());
  }

  /// With the arguments that all reductions end in.
  template <class Function, class... Extra>
  void def_reduction(const std::string& name, const std::string& doc, Function function,
                     const Extra&... extra) {
    def(name, doc, function, extra..., "op"_a = "sum", "order"_a = "automatic",
        "factor"_a = nb::none());
  }

  GroupClass& group;  // NOLINT(*-avoid-const-or-ref-data-members)
};

template <bool kBlocks>
void bind_reductions(Form<kBlocks> form) {
  using Call = GroupCall<kBlocks>;
  const auto to_all = [&](const std::string& name, const std::string& doc, auto blocking,
                          auto nonblocking) {
    form.def_reduction(
        name, doc + " Without an output, it works in place.",
        [=](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output,
            const OpArgument& op, const OrderArgument& order, std::optional<double> factor) {
          Call call = Call::in_place(self, input, output);
          return call.run(blocking, nonblocking, call.in().view(), call.out().view(),
                          call.template reduction<ReduceOptions>(op, order, factor));
        },
        "input"_a, "output"_a = nb::none(), nb::kw_only());
  };
  to_all("all_reduce", "Reduce all inputs into every rank's output, with the same bits on each.",
         &Group::all_reduce, &Group::iall_reduce);
  to_all("scan", "Reduce the inputs of the ranks 0 to r into rank r's output.", &Group::scan,
         &Group::iscan);
  to_all("exclusive_scan", "Reduce the inputs of the ranks 0 to r - 1 into rank r's output.",
         &Group::exclusive_scan, &Group::iexclusive_scan);

  form.def_reduction(
      "reduce", "Reduce all inputs into the root's output, or without one into the root's input.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output, int root,
         const OpArgument& op, const OrderArgument& order, std::optional<double> factor) {
        Call call =
            self->rank() == root ? Call::in_place(self, input, output) : Call(self, input, output);
        return call.run(&Group::reduce, &Group::ireduce, call.in().view(), call.out().view(), root,
                        call.template reduction<ReduceOptions>(op, order, factor));
      },
      "input"_a, "output"_a = nb::none(), nb::kw_only(), "root"_a);
  form.def_reduction(
      "reduce_scatter",
      "Reduce slice r of all inputs into rank r's output. The slices are equal, unless `counts` "
      "gives the rows of each. With `accumulate`, the result is added to the output.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output,
         const std::optional<CountList>& counts, bool accumulate, const OpArgument& op,
         const OrderArgument& order, std::optional<double> factor) {
        Call call(self, input, output);
        auto options = call.template reduction<ReduceScatterOptions>(op, order, factor);
        options.accumulate = accumulate;
        if (counts) {
          return call.run(&Group::reduce_scatter_v, &Group::ireduce_scatter_v, call.in().rows(),
                          call.out().rows(), *counts, options);
        }
        return call.run(&Group::reduce_scatter, &Group::ireduce_scatter, call.in().view(),
                        call.out().view(), options);
      },
      "input"_a, "output"_a, nb::kw_only(), "counts"_a = nb::none(), "accumulate"_a = false);
}

template <bool kBlocks>
void bind_moves(Form<kBlocks> form) {
  using Call = GroupCall<kBlocks>;
  form.def(
      "all_gather",
      "Put rank r's input into slice r of every rank's output. The slices are equal, unless "
      "`counts` gives the rows of each.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output,
         const std::optional<CountList>& counts) {
        Call call(self, input, output);
        if (counts) {
          return call.run(&Group::all_gather_v, &Group::iall_gather_v, call.in().rows(),
                          call.out().rows(), *counts, call.options());
        }
        return call.run(&Group::all_gather, &Group::iall_gather, call.in().view(),
                        call.out().view(), call.options());
      },
      "input"_a, "output"_a, nb::kw_only(), "counts"_a = nb::none());
  form.def(
      "gather",
      "An `all_gather` into the root's output alone. Other ranks may pass None as their output. If "
      "the root passes `counts`, the others do too, but theirs may be empty.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output, int root,
         const std::optional<CountList>& counts) {
        Call call(self, input, output);
        if (counts) {
          return call.run(&Group::gather_v, &Group::igather_v, call.in().rows(), call.out().rows(),
                          *counts, root, call.options());
        }
        return call.run(&Group::gather, &Group::igather, call.in().view(), call.out().view(), root,
                        call.options());
      },
      "input"_a, "output"_a.none(), nb::kw_only(), "root"_a, "counts"_a = nb::none());
  form.def(
      "scatter",
      "Put slice r of the root's input into rank r's output. Other ranks may pass None as their "
      "input. `counts` is as for `gather`.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output, int root,
         const std::optional<CountList>& counts) {
        Call call(self, input, output);
        if (counts) {
          return call.run(&Group::scatter_v, &Group::iscatter_v, call.in().rows(),
                          call.out().rows(), *counts, root, call.options());
        }
        return call.run(&Group::scatter, &Group::iscatter, call.in().view(), call.out().view(),
                        root, call.options());
      },
      "input"_a.none(), "output"_a, nb::kw_only(), "root"_a, "counts"_a = nb::none());
  form.def(
      "broadcast",
      "Put the root's input into every rank's output. Without an output, it works in place.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output, int root) {
        Call call = Call::in_place(self, input, output);
        return call.run(&Group::broadcast, &Group::ibroadcast, call.in().view(), call.out().view(),
                        root, call.options());
      },
      "input"_a.none(), "output"_a = nb::none(), nb::kw_only(), "root"_a);
  form.def(
      "all_to_all",
      "Put slice s of rank r's input into slice r of rank s's output. The slices are equal, unless "
      "the two lists give their rows. Without an output, equal slices are exchanged in place.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output,
         const std::optional<CountList>& input_counts,
         const std::optional<CountList>& output_counts) {
        Call call = Call::in_place(self, input, output);
        if (input_counts && output_counts) {
          return call.run(&Group::all_to_all_v, &Group::iall_to_all_v, call.in().rows(),
                          call.out().rows(), *input_counts, *output_counts, call.options());
        }
        if (input_counts || output_counts) {
          detail::refuse(
              "all_to_all needs both input_counts and output_counts, or neither; "
              "receive_counts turns the first into the second");
        }
        return call.run(&Group::all_to_all, &Group::iall_to_all, call.in().items(),
                        call.out().items(), call.options());
      },
      "input"_a, "output"_a = nb::none(), nb::kw_only(), "input_counts"_a = nb::none(),
      "output_counts"_a = nb::none());
  form.def("barrier", "No rank passes it before all have reached it. It waits for no GPU.",
           [](const PyGroup& self) {
             Call call(self, nb::none(), nb::none());
             return call.run(&Group::barrier, &Group::ibarrier, call.options());
           });
}

Envelope to_peer(std::optional<int> rank, int tag) { return {rank.value_or(kNobody), tag}; }

template <bool kBlocks>
void bind_messages(Form<kBlocks> form) {
  using Call = GroupCall<kBlocks>;
  form.def(
      "send", "Send a message, which may wait for its receive. To None, it sends nothing.",
      [](const PyGroup& self, const ArrayArgument& input, std::optional<int> to, int tag) {
        Call call(self, input, nb::none());
        return call.run(&Group::send, &Group::isend, call.in().view(), to_peer(to, tag),
                        call.options());
      },
      "input"_a, "to"_a.none(), nb::kw_only(), "tag"_a = 0);
  form.def(
      "recv", "Receive a message of exactly the output's length. From None, it does nothing.",
      [](const PyGroup& self, const ArrayArgument& output, std::optional<int> source, int tag) {
        Call call(self, nb::none(), output);
        return call.run(&Group::recv, &Group::irecv, call.out().view(), to_peer(source, tag),
                        call.options());
      },
      "output"_a, "source"_a.none(), nb::kw_only(), "tag"_a = 0);
  form.def(
      "exchange", "A send and a receive side by side, so that rings of ranks cannot deadlock.",
      [](const PyGroup& self, const ArrayArgument& input, const ArrayArgument& output,
         std::optional<int> to, std::optional<int> source, int tag) {
        Call call(self, input, output);
        return call.run(&Group::exchange, &Group::iexchange, call.in().view(), to_peer(to, tag),
                        call.out().view(), to_peer(source, tag), call.options());
      },
      "input"_a, "output"_a, nb::kw_only(), "to"_a.none(), "source"_a.none(), "tag"_a = 0);
}

void bind_unknown_lengths(GroupClass& group) {
  group.def(
      "recv_up_to",
      [](const PyGroup& self, const ArrayArgument& output, int source, int tag) {
        const Array array(output, Array::Use::write, "the output");
        const Records rows = array.rows();
        const Caller caller = python_caller();
        return without_gil([&] { return self->recv_up_to(rows, {source, tag}, caller); });
      },
      "output"_a, "source"_a, nb::kw_only(), "tag"_a = 0,
      "Receive a message of any number of rows that fits, on the CPU, and describe it.");
  group.def(
      "irecv_up_to",
      [](const PyGroup& self, const ArrayArgument& output, int source, int tag) {
        Operands operands = operands_of(nb::none(), output);
        const Records rows = operands.output.rows();
        const auto info = std::make_shared<MessageInfo>();
        const Caller caller = python_caller();
        Request request =
            without_gil([&] { return self->irecv_up_to(rows, {source, tag}, *info, {}, caller); });
        return PyRequest(std::move(request), self.context, std::move(operands), info);
      },
      "output"_a, "source"_a, nb::kw_only(), "tag"_a = 0,
      "Start `recv_up_to`, and return at once.");
  group.def(
      "probe",
      [](const PyGroup& self, int source, int tag) {
        const Caller caller = python_caller();
        return without_gil([&] { return self->probe({source, tag}, caller); });
      },
      "source"_a, nb::kw_only(), "tag"_a = 0,
      "Wait for a message on the CPU, and describe it without receiving it.");
  group.def(
      "receive_counts",
      [](const PyGroup& self, const CountList& input_counts) {
        const Caller caller = python_caller();
        return without_gil([&] { return self->receive_counts(input_counts, caller); });
      },
      "input_counts"_a, "Collective. Return the count that each rank has listed for this one.");
}

void bind_making(GroupClass& group) {
  group.def(
      "split",
      [](const PyGroup& self, std::optional<int> color, int key, const std::string& name,
         std::optional<double> timeout) {
        PyGroup part = self.derive(
            [&] { return self->split(color.value_or(kNobody), key, {name, seconds(timeout)}); });
        return *part ? std::optional(part) : std::nullopt;
      },
      "color"_a.none(), "key"_a = 0, nb::kw_only(), "name"_a = "", "timeout"_a = nb::none(),
      "Collective. The ranks with one color form a group, in the order of their keys. A rank "
      "whose color is None gets None.");
  group.def(
      "duplicate",
      [](const PyGroup& self, const std::string& name, std::optional<double> timeout) {
        return self.derive([&] { return self->duplicate({name, seconds(timeout)}); });
      },
      nb::kw_only(), "name"_a = "", "timeout"_a = nb::none(),
      "Collective. A group of the same ranks, whose calls never meet this one's. Give each thread "
      "its own.");
  group.def(
      "allocate",
      [](const PyGroup& self, const std::variant<std::int64_t, Shape>& sizes,
         const DTypeArgument& dtype, const DeviceArgument& device) {
        const Shape shape = sizes.index() == 0 ? Shape{std::get<0>(sizes)} : std::get<1>(sizes);
        const DType type = dtype_from(dtype);
        const AllocateOptions options{.device = unless_none(device, device_from)};
        const Bound<Buffer> buffer = self.derive([&] {
          return self->allocate(static_cast<std::size_t>(element_count(shape)), type, options);
        });
        return PyView(buffer->view(), buffer).with_shape(shape);
      },
      "shape"_a, "dtype"_a, nb::kw_only(), "device"_a = nb::none(),
      "Collective. Zeroed memory that the ranks of a node read from each other in place, which "
      "makes calls on it faster.");
  group.def(
      "_announce_departure",
      [](const PyGroup& self, const std::string& reason) {
        detail::GroupState::of(*self).announce_departure(reason);
      },
      NoGil());
  group.def("_make_mpi_comm", [](const PyGroup& self) {
    return without_gil([&] { return MPI_Comm_c2f(self->make_mpi_comm()); });
  });
}

}  // namespace

void bind_group(nb::module_& module) {
  module.attr("ANY_SOURCE") = kAnySource;
  module.attr("ANY_TAG") = kAnyTag;

  GroupClass group(module, "Group",
                   "Ranks that communicate together. All of them make the same collective calls in "
                   "the same order. Roots and peers are ranks of the group.");
  group.def_prop_ro("name", [](const PyGroup& self) { return self->name(); })
      .def_prop_ro("rank", [](const PyGroup& self) { return self->rank(); })
      .def_prop_ro("size", [](const PyGroup& self) { return self->size(); })
      .def_prop_ro(
          "ranks", [](const PyGroup& self) { return self->ranks(); },
          "The context rank of each member.")
      .def_prop_rw(
          "timeout", [](const PyGroup& self) { return self->timeout().count(); },
          [](const PyGroup& self, double limit) { self->set_timeout(*seconds(limit)); },
          "The seconds that this rank waits for the others. `math.inf` turns the limit off.")
      .def("__repr__", [](const PyGroup& self) {
        return fmt::format("<meshard.Group \"{}\", rank {} of {}>", self->name(), self->rank(),
                           self->size());
      });
  bind_reductions(Form<true>{group});
  bind_reductions(Form<false>{group});
  bind_moves(Form<true>{group});
  bind_moves(Form<false>{group});
  bind_messages(Form<true>{group});
  bind_messages(Form<false>{group});
  bind_unknown_lengths(group);
  bind_making(group);

  using PyPreemption = Bound<Preemption>;
  nb::class_<PyPreemption>(module, "Preemption",
                           "Lets a job save before a scheduler ends it. While this object lives, "
                           "SIGTERM and SIGUSR1 are only noted.")
      .def(nb::new_([](const PyGroup& of) { return of.derive([&] { return Preemption(*of); }); }),
           "group"_a)
      .def(
          "should_stop",
          [](const PyPreemption& self) {
            const Caller caller = python_caller();
            return without_gil([&] { return self->should_stop(caller); });
          },
          "Collective; call it once a step. True on all ranks once any has had a signal.")
      .def("request_stop", released(&Preemption::request_stop), "Stop for a reason of your own.");
}

}  // namespace meshard::python
