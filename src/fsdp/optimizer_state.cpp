#include "fsdp/optimizer_state.hpp"

#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

/// Counts the steps without moments, which only stochastic rounding needs.
constexpr std::string_view kPlainSteps = ".step_without_momentum";

kernels::PartPlace place_of(const ModelSpec::Param& param) {
  const std::vector<std::int64_t> strides = strides_of(param.shape);
  kernels::PartPlace place;
  std::uint64_t run = 1;
  for (std::size_t dim = param.shape.size(); param.count > 0 && dim-- > 0;) {
    place.start += param.box.offset[dim] * strides[dim];
    run *= param.box.shape[dim];
    const std::uint64_t gap = (param.shape[dim] - param.box.shape[dim]) * strides[dim];
    if (gap > 0 && run < param.count) place.gaps[place.gap_count++] = {run, gap};
  }
  return place;
}

}  // namespace

OptimizerState::OptimizerState(std::shared_ptr<Model> model, const std::vector<Param>& params,
                               std::vector<std::string_view> moment_names, bool may_lack_moments)
    : model_(std::move(model)),
      shards_(model_of(model_).built("an optimizer's constructor").shards),
      moment_names_(std::move(moment_names)),
      may_lack_moments_(may_lack_moments),
      entry_of_(shards_.plan.params.size(), -1),
      entries_(params.size()) {
  for (const Param& param : params) {
    const int index = ParamAccess::index_in(model_, param);
    if (entry_of_[index] >= 0) refuse("an optimizer was given \"{}\" twice", param.name());
    entry_of_[index] = static_cast<int>(params_.size());
    params_.push_back(index);
  }
  shards_.everyone.bootstrap().all_or_none("allocating for an optimizer's steps", [&] {
    steps_ = shards_.shard_device.allocate(2 * entries_.size(), DType::i64);
    place_parts();
  });
}

void OptimizerState::place_parts() {
  const auto rounds = [&](int param) {
    return shards_.spec.params()[param].policy.stored != DType::f32;
  };
  if (std::ranges::none_of(params_, rounds)) return;
  std::vector<kernels::PartPlace> places;
  places.reserve(params_.size());
  for (const int param : params_) places.push_back(place_of(shards_.spec.params()[param]));
  const ConstView bytes(places.data(), places.size() * sizeof(places[0]), DType::u8);
  parts_ = shards_.shard_device.allocate(bytes.count(), DType::u8);
  shards_.shard_kernels.upload(shards_.shard_stream, bytes, parts_->view());
}

std::size_t OptimizerState::entry_of(const Param& param) const {
  const int entry = entry_of_[ParamAccess::index_in(model_, param)];
  if (entry < 0) refuse("the optimizer was not given the parameter \"{}\"", param.name());
  return entry;
}

int OptimizerState::moments_wanted(std::size_t entry) const {
  if (entries_[entry].has_stored_moments) return static_cast<int>(moment_names_.size());
  return described(entry).trainable ? entries_[entry].moments_used : 0;
}

void OptimizerState::provide_moments() {
  const auto piece_count = [&](std::size_t entry) { return shards_.piece(params_[entry]).count; };
  // Each starts on a cache line.
  const auto room = [&](std::size_t entry) {
    return round_up(piece_count(entry), kCacheLine / sizeof(float));
  };
  bool lacks_any = false;
  std::size_t count = 0;
  for (std::size_t entry = 0; entry < entries_.size(); ++entry) {
    if (entries_[entry].moments >= moments_wanted(entry)) continue;
    lacks_any = true;
    count += moments_wanted(entry) * room(entry);
  }
  if (!lacks_any) return;
  shards_.device.refuse_capture(
      "an optimizer's first step after unfreezing or turning on momentum, which allocates,");
  const SetupLock setting_up = shards_.everyone.environment().lock_setup();
  std::shared_ptr<Allocation> made;
  shards_.everyone.bootstrap().all_or_none("allocating an optimizer's moments", [&] {
    made = shards_.shard_device.allocate(count, DType::f32);
  });
  moments_.push_back(made);
  count = 0;
  for (std::size_t entry = 0; entry < entries_.size(); ++entry) {
    for (Entry& own = entries_[entry]; own.moments < moments_wanted(entry); count += room(entry))
      own.pieces[own.moments++] = made->view().slice(count, piece_count(entry));
  }
}

kernels::UpdateTensors OptimizerState::tensors_of(std::size_t entry) const {
  const Entry& own = entries_[entry];
  const int param = params_[entry];
  return {.value = shards_.value(param),
          .grad = shards_.grad(param),
          .mean = own.moments_used > 0 ? own.pieces[0] : View(),
          .variance = own.pieces[1],
          .part = parts_ ? static_cast<const kernels::PartPlace*>(parts_->view().data()) + entry
                         : nullptr,
          .first = shards_.piece(param).part_offset};
}

kernels::StepCounts* OptimizerState::steps_of(std::size_t entry) const {
  return static_cast<kernels::StepCounts*>(steps_->view().data()) + entry;
}

std::size_t OptimizerState::bytes() const {
  std::size_t bytes = 0;
  for (const auto& moments : moments_) bytes += bytes_in(moments);
  return bytes;
}

std::vector<StateEntry> OptimizerState::state_entries() {
  const bool is_loading = std::exchange(is_loading_, false);
  shards_.device.refuse_capture("a save or load");
  provide_moments();
  model_->settle_for_state();
  std::vector<StateEntry> all;
  for (std::size_t entry = 0; entry < entries_.size(); ++entry) {
    const Entry& own = entries_[entry];
    const auto add_count = [&](std::string_view suffix, std::size_t word, bool zero_if_absent) {
      all.push_back({.name = described(entry).name + std::string(suffix),
                     .shape = {},
                     .boxes = {Box()},
                     .data = steps_->view().slice((2 * entry) + word, 1),
                     .zero_if_absent = zero_if_absent});
    };
    // A load does without this count, which a checkpoint of f32 weights does not have.
    const bool counts_plain_steps =
        may_lack_moments_ && size_of(described(entry).policy.stored) == 2;
    if (is_loading ? own.has_stored_plain_steps : counts_plain_steps)
      add_count(kPlainSteps, 1, /*zero_if_absent=*/true);
    if (own.moments > 0) add_count(".step", 0, own.was_saved_without_moments);
    for (int moment = 0; moment < own.moments; ++moment) {
      all.push_back(
          model_->entry_like(params_[entry], own.pieces.at(moment), moment_names_[moment]));
      all.back().zero_if_absent = own.was_saved_without_moments;
    }
  }
  return all;
}

void OptimizerState::prepare_entries(const std::function<bool(const std::string&)>& is_stored) {
  is_loading_ = true;
  for (std::size_t entry = 0; entry < entries_.size(); ++entry) {
    Entry& own = entries_[entry];
    const std::string& name = described(entry).name;
    own.has_stored_moments = is_stored(name + std::string(moment_names_[0]));
    own.was_saved_without_moments = !own.has_stored_moments && !is_stored(name + ".step");
    own.has_stored_plain_steps = may_lack_moments_ && is_stored(name + std::string(kPlainSteps));
  }
}

}  // namespace meshard::detail
