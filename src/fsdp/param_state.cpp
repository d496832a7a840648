#include "meshard/param_state.hpp"

#include <map>

#include "core/views.hpp"
#include "fsdp/model.hpp"

namespace meshard {

struct detail::ParamArrays {
  std::shared_ptr<Model> model;
  std::string suffix;
  std::shared_ptr<Allocation> memory{};
  std::map<int, View> pieces{};  ///< By parameter.
};

namespace {

using detail::ParamAccess;
using detail::ParamArrays;

void allocate_arrays(ParamArrays& arrays, const detail::Shards& shards,
                     const ParamStateOptions& options) {
  const auto room = [&](int param) {
    return detail::round_up(shards.piece(param).count, detail::kCacheLine);
  };
  std::size_t count = 0;
  for (const auto& [param, piece] : arrays.pieces) count += room(param);
  shards.everyone.bootstrap().all_or_none("allocating a ParamState", [&] {
    arrays.memory = shards.shard_device.allocate(count, options.dtype);
  });
  count = 0;
  for (auto& [param, piece] : arrays.pieces) {
    piece = arrays.memory->view().slice(count, shards.piece(param).count);
    count += room(param);
    if (options.copies_values)
      shards.shard_kernels.cast(shards.shard_stream, shards.value(param), piece);
  }
}

std::shared_ptr<ParamArrays> make_arrays(const std::shared_ptr<detail::Model>& model,
                                         const std::vector<Param>& params,
                                         const ParamStateOptions& options) {
  return detail::model_of(model).collectively({}, [&] {
    const detail::Shards& shards = model->built("ParamState's constructor").shards;
    shards.device.refuse_capture("ParamState's constructor");
    detail::check_tensor_dtype(options.dtype, "a ParamState");
    auto arrays = std::make_shared<ParamArrays>(ParamArrays{model, options.suffix});
    for (const Param& param : params) {
      if (!arrays->pieces.try_emplace(ParamAccess::index_in(model, param)).second)
        detail::refuse("a ParamState was given \"{}\" twice", param.name());
      if (options.copies_values && !detail::castable(param.precision().stored, options.dtype)) {
        detail::refuse(
            "a ParamState in {} cannot copy \"{}\", which is stored in {}; leave out "
            "copies_values, or that parameter",
            name_of(options.dtype), param.name(), name_of(param.precision().stored));
      }
    }
    const detail::SetupLock setting_up = shards.everyone.environment().lock_setup();
    allocate_arrays(*arrays, shards, options);
    return arrays;
  });
}

}  // namespace

ParamState::ParamState(Fsdp& model, const ParamStateOptions& options)
    : state_(make_arrays(detail::Access::pointer(model), model.params(), options)) {}

ParamState::ParamState(const std::vector<Param>& params, const ParamStateOptions& options)
    : state_(make_arrays(detail::owner_of(params, "a ParamState's"), params, options)) {}

View ParamState::shard(const Param& param) const {
  const ParamArrays& arrays = detail::Access::state(*this);
  const auto found = arrays.pieces.find(ParamAccess::index_in(arrays.model, param));
  if (found == arrays.pieces.end())
    detail::refuse("the ParamState was not given the parameter \"{}\"", param.name());
  return found->second;
}

std::size_t ParamState::bytes() const {
  return detail::bytes_in(detail::Access::state(*this).memory);
}

std::vector<StateEntry> ParamState::state_entries() {
  const ParamArrays& arrays = detail::Access::state(*this);
  arrays.model->settle_for_state();
  std::vector<StateEntry> entries;
  entries.reserve(arrays.pieces.size());
  for (const auto& [param, piece] : arrays.pieces)
    entries.push_back(arrays.model->entry_like(param, piece, arrays.suffix));
  return entries;
}

}  // namespace meshard
