// A model's passes and holds, and the views that they give.

#include "fsdp/model.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view direction_of(PassId pass) {
  return pass.backward ? "backward" : "forward";
}

constexpr std::string_view beginning_of(PassId pass) {
  if (pass.by_calls) return pass.backward ? "Unit::begin_backward" : "Unit::begin_forward";
  return pass.backward ? "Unit::backward" : "Unit::forward";
}

}  // namespace

std::optional<std::size_t> Model::find_pass(PassId pass) const {
  for (std::size_t index = passes_.size(); index-- > 0;) {
    if (passes_[index].id == pass) return index;
  }
  return std::nullopt;
}

Trace::OpenRange Model::open_range(PassId pass) const {
  return trace().open(direction_of(pass), spec_.units()[pass.unit].name);
}

void Model::begin_pass(PassId pass) {
  Built& parts = running(beginning_of(pass));
  if (pass.by_calls && find_pass(pass)) {
    fail(ErrorCode::misuse,
         "{0} was called on {1}, whose last {2} pass is still open; call Unit::end_{2} first",
         beginning_of(pass), label(pass.unit), direction_of(pass));
  }
  if (pass.backward) parts.reducer.check_room(pass.unit);
  parts.gatherer.begin_pass(pass);
  if (pass.backward) {
    try {
      parts.reducer.before_pass(pass.unit);
    } catch (...) {
      parts.gatherer.schedule.end_pass(pass);
      throw;
    }
    last_backward_ = pass.unit;
    mark_gradients_changed();
  }
  // From here, so that a gap in the timeline is time spent waiting for the parameters.
  passes_.push_back({pass, open_range(pass)});
}

void Model::refuse_end(PassId pass) const {
  if (find_pass({pass.unit, pass.backward, /*by_calls=*/false})) {
    fail(ErrorCode::misuse,
         "Unit::end_{0} was called inside Unit::{0} of {1}; that pass ends when its function "
         "returns",
         direction_of(pass), label(pass.unit));
  }
  const PassId other = {pass.unit, !pass.backward, /*by_calls=*/true};
  if (find_pass(other)) {
    fail(ErrorCode::misuse,
         "Unit::end_{0} was called on {1}, whose open pass is a {2} pass; call Unit::end_{2}",
         direction_of(pass), label(pass.unit), direction_of(other));
  }
  fail(ErrorCode::misuse,
       "Unit::end_{0} was called on {1}, which has no open {0} pass; call Unit::begin_{0} first, "
       "and end each pass once",
       direction_of(pass), label(pass.unit));
}

// If this throws before it has closed the pass, the pass is still open.
void Model::end_pass(PassId pass) {
  built("the end of a pass");
  const std::optional<std::size_t> index = find_pass(pass);
  if (!index) refuse_end(pass);
  check_capture("the end of a pass");
  if (pass.backward && !spoilt_by_) built_->reducer.after_pass(pass.unit);
  close_pass(*index);
  // A later pass began while this one had its slot, and may have been unable to prefetch.
  if (*index < passes_.size() && !spoilt_by_) built_->gatherer.look_ahead(passes_.back().id);
}

// Ranges must nest, so those of later passes end here too, and begin again.
// NOLINTNEXTLINE(bugprone-exception-escape): the mesh of a model is never empty.
void Model::close_pass(std::size_t index) noexcept {
  built_->gatherer.schedule.end_pass(passes_[index].id);
  for (std::size_t later = passes_.size(); later-- > index;) trace().close(passes_[later].range);
  passes_.erase(passes_.begin() + static_cast<std::ptrdiff_t>(index));
  for (OpenPass& later : std::span(passes_).subspan(index)) later.range = open_range(later.id);
}

void Model::drop_pass(PassId pass) noexcept {
  const std::optional<std::size_t> index = find_pass(pass);
  if (!index) return;
  if (pass.backward && !spoilt_by_) spoilt_by_ = pass.unit;
  close_pass(*index);
}

void Model::cancel_passes() {
  for (std::size_t index = passes_.size(); index-- > 0;) {
    if (passes_[index].id.by_calls) drop_pass(passes_[index].id);
  }
}

void Model::check_open(int unit, bool backward) const {
  if (find_pass({unit, backward, false}) || find_pass({unit, backward, true})) return;
  fail(ErrorCode::misuse,
       "a Pass of {0} was used after its {1} pass had ended; use it before Unit::end_{1}, or "
       "before its function returns",
       label(unit), direction_of({unit, backward}));
}

void Model::hold(int unit) { running("Unit::gather").gatherer.hold(unit); }

void Model::release(int unit) {
  GatherSchedule& schedule = running("Unit::release").gatherer.schedule;
  if (schedule.in_a_pass(unit)) {
    fail(ErrorCode::misuse,
         "{} was released inside a pass that needs it; release it after that pass", label(unit));
  }
  schedule.release(unit);
}

View Model::value(int param) {
  Gatherer& gatherer = built("Param::gathered").gatherer;
  // The memory belongs to the unit only for now, so a graph must hold the gather too.
  if (built_->shards.device.is_capturing()) check_capture("Pass::value or Param::gathered");
  const ModelSpec::Param& wanted = spec_.params()[param];
  if (wanted.room > 0 && !gatherer.schedule.in_use(wanted.unit)) {
    fail(ErrorCode::misuse,
         "\"{}\" was read outside a pass of {}, which is not gathered; read it in Unit::forward or "
         "Unit::backward, or call Unit::gather first",
         wanted.name, label(wanted.unit));
  }
  return gatherer.value(param);
}

View Model::scales(int param) {
  static_cast<void>(value(param));
  const ModelSpec::Param& wanted = spec_.params()[param];
  if (!wanted.policy.quantize || wanted.policy.param != DType::f8_e4m3) {
    fail(ErrorCode::misuse, "{}: a pass asked for the scales of \"{}\", which has none; {}",
         label(wanted.unit), wanted.name,
         is_trainable_dtype(wanted.policy.stored)
             ? "for codes and scales, give it the parameter dtype f8_e4m3"
             : "it is gathered as it is stored, so add your own scales as another parameter");
  }
  return built_->gatherer.scales(param);
}

View Model::grad(int param, bool overwrite) {
  Reducer& reducer = built_->reducer;
  const ModelSpec::Param& wanted = spec_.params()[param];
  if (!wanted.trainable) {
    fail(ErrorCode::misuse, "{}: \"{}\" is frozen, and has no gradient; ask Param::trainable first",
         label(wanted.unit), wanted.name);
  }
  if (wanted.room > 0 && (spoilt_by_ || !reducer.is_writable(wanted.unit))) {
    fail(ErrorCode::misuse,
         "the gradient of \"{}\" was used outside a backward pass of {}; after backward, use "
         "Param::shard_grad",
         wanted.name, label(wanted.unit));
  }
  if (reducer.is_shared_sum(param)) {
    fail(ErrorCode::misuse,
         "a pass of {} would add to the gradient of \"{}\" on this stage alone; call "
         "sum_shared_grad after the last microbatch",
         label(wanted.unit), wanted.name);
  }
  if (overwrite && reducer.touched(param)) {
    fail(ErrorCode::misuse,
         "a pass of {} would overwrite the gradient of \"{}\", which already has a part; use "
         "Pass::grad and add to it",
         label(passes_.back().id.unit), wanted.name);
  }
  const bool enqueues_zeroing = !overwrite && !reducer.touched(param);
  if (enqueues_zeroing || built_->shards.device.is_capturing())
    check_capture(overwrite ? "Pass::grad_to_overwrite" : "Pass::grad");
  return reducer.grad(param, /*zero=*/!overwrite);
}

}  // namespace meshard::detail
