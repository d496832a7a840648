#include "capi/call_options.hpp"

using namespace meshard;
using namespace meshard::capi;

struct meshard_halo {
  HaloExchange plan;
  /// A run's tensors, kept here so that it allocates nothing. It is empty between runs.
  mutable std::vector<DistTensor> fields;
};

namespace {

void list_fields(const meshard_tensor* const* fields, size_t count, std::vector<DistTensor>& list) {
  list.clear();
  for (const meshard_tensor* field : list_of(fields, count, "fields"))
    list.push_back(NEEDED(field)->tensor);
}

using HaloRun = void (HaloExchange::*)(Fields, const CallOptions&, Caller) const;

meshard_status run_halo(HaloRun run, const meshard_halo* plan, const meshard_tensor* const* fields,
                        size_t count, const meshard_call_options* options,
                        const char* function = __builtin_FUNCTION()) {
  const meshard_status status = guarded(
      [&](Caller caller) {
        list_fields(fields, count, NEEDED(plan)->fields);
        (plan->plan.*run)(plan->fields, call_options(options), caller);
      },
      function);
  if (plan != nullptr) plan->fields.clear();
  return status;
}

}  // namespace

meshard_status meshard_tensor_fill_ghosts(const meshard_tensor* tensor) {
  return guarded([&](Caller caller) { NEEDED(tensor)->tensor.fill_ghosts(caller); });
}

meshard_status meshard_tensor_add_ghosts(const meshard_tensor* tensor) {
  return guarded([&](Caller caller) { NEEDED(tensor)->tensor.add_ghosts(caller); });
}

meshard_status meshard_halo_create(const meshard_tensor* const* fields, size_t count,
                                   meshard_halo** plan) {
  return guarded([&] {
    hand_out(plan, "plan", [&] {
      meshard_halo made;
      list_fields(fields, count, made.fields);
      made.plan = HaloExchange(made.fields);
      made.fields.clear();
      return made;
    });
  });
}

void meshard_halo_destroy(meshard_halo* plan) { delete plan; }

meshard_status meshard_halo_fill(const meshard_halo* plan, const meshard_tensor* const* fields,
                                 size_t count, const meshard_call_options* options) {
  return run_halo(&HaloExchange::fill, plan, fields, count, options);
}

meshard_status meshard_halo_add(const meshard_halo* plan, const meshard_tensor* const* fields,
                                size_t count, const meshard_call_options* options) {
  return run_halo(&HaloExchange::add, plan, fields, count, options);
}

meshard_status meshard_halo_begin_fill(const meshard_halo* plan,
                                       const meshard_tensor* const* fields, size_t count,
                                       const meshard_call_options* options) {
  return run_halo(&HaloExchange::begin_fill, plan, fields, count, options);
}

meshard_status meshard_halo_begin_add(const meshard_halo* plan, const meshard_tensor* const* fields,
                                      size_t count, const meshard_call_options* options) {
  return run_halo(&HaloExchange::begin_add, plan, fields, count, options);
}

meshard_status meshard_halo_finish(const meshard_halo* plan, const meshard_call_options* options) {
  return guarded([&](Caller caller) { NEEDED(plan)->plan.finish(call_options(options), caller); });
}

meshard_status meshard_halo_neighbors(const meshard_halo* plan, const int** ranks, size_t* count) {
  return guarded([&] {
    const std::vector<int>& neighbors = NEEDED(plan)->plan.neighbors();
    NEEDED(count);
    *NEEDED(ranks) = neighbors.data();
    *count = neighbors.size();
  });
}
