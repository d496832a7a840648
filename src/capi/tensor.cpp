#include "capi/call_options.hpp"
#include "capi/requests.hpp"

using namespace meshard;
using namespace meshard::capi;

struct meshard_redistribution {
  Redistribution plan;
};

namespace {

Layout layout_of(const char* split, const meshard_tensor_options& options) {
  Layout layout(split_of(split));
  for (const std::string& axis : axes_of(options.partial)) {
    layout = layout.with_partial(axis, enum_of<Op>(options.partial_op));
  }
  return layout;
}

Ghosts ghosts_of(const meshard_tensor_options& options, std::size_t ndim) {
  const std::span periodic(options.periodic, options.periodic != nullptr ? ndim : 0);
  return {.width = shape_of(options.ghost_width, options.ghost_width != nullptr ? ndim : 0),
          .periodic = {periodic.begin(), periodic.end()},
          .corners = options.corners != 0};
}

}  // namespace

meshard_status meshard_box_of(const meshard_mesh* mesh, const int64_t* shape, size_t ndim,
                              const char* split, int rank, meshard_box* box) {
  return guarded([&] {
    *NEEDED(box) = to_c(box_of(NEEDED(mesh)->mesh, shape_of(shape, ndim), split_of(split), rank));
  });
}

meshard_status meshard_choose_grid(const int64_t* shape, size_t ndim, int ranks, int* sizes) {
  return guarded([&] {
    const Shape whole = shape_of(shape, ndim);
    std::vector<Axis> axes;
    for (const int size : list_of(sizes, ndim, "sizes"))
      axes.push_back({fmt::format("d{}", axes.size()), size});
    std::ranges::transform(choose_grid(axes, whole, ranks), sizes, &Axis::size);
  });
}

meshard_status meshard_tensor_create(const meshard_mesh* mesh, const int64_t* shape, size_t ndim,
                                     meshard_dtype dtype, const char* split,
                                     const meshard_tensor_options* options,
                                     meshard_tensor** tensor) {
  return guarded([&] {
    const meshard_tensor_options given = completed(options, MESHARD_TENSOR_OPTIONS_INIT);
    const Shape whole = shape_of(shape, ndim);
    hand_out(tensor, "tensor", [&] {
      return meshard_tensor{DistTensor(
          NEEDED(mesh)->mesh, whole, dtype_of(dtype), layout_of(split, given),
          {.device = device_or_default(given.device), .ghosts = ghosts_of(given, ndim)})};
    });
  });
}

meshard_status meshard_tensor_wrap(const meshard_mesh* mesh, const int64_t* shape, size_t ndim,
                                   const char* split, meshard_view memory,
                                   const int64_t* part_shape, const int64_t* strides,
                                   const meshard_tensor_options* options, meshard_tensor** tensor) {
  return guarded([&] {
    const meshard_tensor_options given = completed(options, MESHARD_TENSOR_OPTIONS_INIT);
    const Layout layout = layout_of(split, given);
    const LocalArray part = {.data = view_of(memory),
                             .shape = shape_of(part_shape, ndim, "part_shape"),
                             .strides = shape_of(strides, strides != nullptr ? ndim : 0),
                             .ghosts = ghosts_of(given, ndim)};
    hand_out(tensor, "tensor", [&] {
      return meshard_tensor{
          DistTensor::wrap(NEEDED(mesh)->mesh, shape_of(shape, ndim), layout, part)};
    });
  });
}

void meshard_tensor_destroy(meshard_tensor* tensor) { delete tensor; }

meshard_status meshard_tensor_box(const meshard_tensor* tensor, meshard_box* box) {
  return guarded([&] { *NEEDED(box) = to_c(NEEDED(tensor)->tensor.box()); });
}

meshard_status meshard_tensor_local(const meshard_tensor* tensor, meshard_view* view) {
  return guarded([&] { *NEEDED(view) = to_c(NEEDED(tensor)->tensor.local()); });
}

meshard_status meshard_tensor_storage(const meshard_tensor* tensor, meshard_view* view,
                                      int64_t* strides) {
  return guarded([&] {
    const DistTensor& held = NEEDED(tensor)->tensor;
    NEEDED(strides);
    *NEEDED(view) = to_c(held.storage_with_ghosts());
    std::ranges::copy(held.strides(), strides);
  });
}

meshard_status meshard_tensor_owner_of(const meshard_tensor* tensor, const int64_t* index,
                                       int* rank) {
  return guarded([&] {
    const DistTensor& held = NEEDED(tensor)->tensor;
    *NEEDED(rank) = held.owner_of(list_of(index, held.shape().size(), "index"));
  });
}

meshard_status meshard_tensor_fill(const meshard_tensor* tensor, meshard_fill_function value_at,
                                   void* user) {
  return guarded([&] { NEEDED(tensor)->tensor.fill(filler_of(value_at, user)); });
}

meshard_status meshard_tensor_fill_uniform(const meshard_tensor* tensor, uint64_t seed, double low,
                                           double high) {
  return guarded([&] { NEEDED(tensor)->tensor.fill_uniform(seed, low, high); });
}

meshard_status meshard_tensor_fill_normal(const meshard_tensor* tensor, uint64_t seed, double mean,
                                          double deviation) {
  return guarded([&] { NEEDED(tensor)->tensor.fill_normal(seed, mean, deviation); });
}

meshard_status meshard_tensor_scatter(const meshard_tensor* tensor, meshard_view whole, int root) {
  return guarded(
      [&](Caller caller) { NEEDED(tensor)->tensor.scatter(view_of(whole), root, caller); });
}

meshard_status meshard_tensor_gather(const meshard_tensor* tensor, meshard_view whole, int root) {
  return guarded(
      [&](Caller caller) { NEEDED(tensor)->tensor.gather(view_of(whole), root, caller); });
}

meshard_status meshard_tensor_all_gather(const meshard_tensor* tensor, meshard_view whole) {
  return guarded([&](Caller caller) { NEEDED(tensor)->tensor.all_gather(view_of(whole), caller); });
}

meshard_status meshard_tensor_copy(const meshard_tensor* source, const meshard_tensor* target) {
  return guarded(
      [&](Caller caller) { NEEDED(target)->tensor.copy_from(NEEDED(source)->tensor, caller); });
}

meshard_status meshard_redistribution_create(const meshard_tensor* source,
                                             const meshard_tensor* target,
                                             const meshard_redistribution_options* options,
                                             meshard_redistribution** plan) {
  return guarded([&] {
    const meshard_redistribution_options given =
        completed(options, MESHARD_REDISTRIBUTION_OPTIONS_INIT);
    RedistributionOptions chosen = {.order = enum_of<SumOrder>(given.order)};
    if (given.scratch_bytes != 0) chosen.scratch_bytes = given.scratch_bytes;
    hand_out(plan, "plan", [&] {
      return meshard_redistribution{
          Redistribution(NEEDED(source)->tensor, NEEDED(target)->tensor, chosen)};
    });
  });
}

meshard_status meshard_redistribution_run(const meshard_redistribution* plan,
                                          const meshard_tensor* source,
                                          const meshard_tensor* target,
                                          const meshard_call_options* options) {
  return guarded([&](Caller caller) {
    NEEDED(plan)->plan.run(NEEDED(source)->tensor, NEEDED(target)->tensor, call_options(options),
                           caller);
  });
}

meshard_status meshard_redistribution_irun(const meshard_redistribution* plan,
                                           const meshard_tensor* source,
                                           const meshard_tensor* target,
                                           const meshard_call_options* options,
                                           meshard_request** request) {
  return start_request(request, [&](Caller caller) {
    return NEEDED(plan)->plan.irun(NEEDED(source)->tensor, NEEDED(target)->tensor,
                                   call_options(options), caller);
  });
}

void meshard_redistribution_destroy(meshard_redistribution* plan) { delete plan; }
