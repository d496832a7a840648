// A model's part in a CUDA graph. Each launch takes the model from the state in which the capture
// found it to the one in which the capture left it.

#include "fsdp/model.hpp"

namespace meshard::detail {
namespace {

struct CapturedModel {
  StepState before;
  StepState after;
  StepState present;  ///< Kept, so that a launch allocates nothing.
};

}  // namespace

void Model::read_state(StepState& state) {
  state.settings.trainable.clear();
  for (const ModelSpec::Param& param : spec_.params())
    state.settings.trainable.push_back(param.trainable);
  state.settings.divisor = built_->reducer.sums().divisor;
  state.sync = built_->reducer.sync;
  state.gradients.unreduced = unreduced_;
  built_->reducer.read_state(state.gradients);
  // The verdict on gradients that have since been zeroed makes no difference.
  if (std::ranges::count(state.gradients.nonzero, true) == 0) built_->grad_check.forget();
  built_->grad_check.read_state(state.gradients);
}

void Model::set_state(const StepState& state) {
  built_->reducer.sync = state.sync;
  unreduced_ = state.gradients.unreduced;
  built_->reducer.set_state(state.gradients);
  built_->grad_check.set_state(state.gradients);
  measured_by = {};
}

void Model::refuse_loss_scaler() const {
  if (verdict == Verdict::no_scaler) return;
  fail(ErrorCode::misuse,
       "a model with a LossScaler cannot be part of a CUDA graph, because the scale changes on the "
       "host; train in bf16, or without a graph");
}

// A graph gathers into the same memory as the units that are held.
void Model::refuse_holds() const {
  for (int unit = 0; unit < std::ssize(spec_.units()); ++unit) {
    if (!built_->gatherer.schedule.in_use(unit)) continue;
    fail(ErrorCode::misuse,
         "{} is held by Unit::gather outside the graph; release it first, or gather it inside the "
         "capture",
         label(unit));
  }
}

void Model::check_fit(const StepState& captured, StepState& present) {
  between_phases("Graph::launch");
  refuse_loss_scaler();
  refuse_holds();
  read_state(present);
  if (present.settings != captured.settings) {
    fail(ErrorCode::misuse,
         "a parameter was frozen or unfrozen, or the gradients' divisor was changed, since the "
         "capture; take one ordinary step, and capture the work again");
  }
  if (present.sync != captured.sync) {
    fail(ErrorCode::misuse,
         "the model has another GradSync than when the capture began; call Fsdp::set_grad_sync "
         "first, or capture a graph for each GradSync");
  }
  if (present.gradients != captured.gradients) {
    if (present.gradients.nonzero == captured.gradients.nonzero &&
        present.gradients.used != captured.gradients.used) {
      fail(ErrorCode::misuse,
           "the backward passes have asked for other parameters' gradients than before the "
           "capture; ask for the same ones in each step, or keep the update out of the graph");
    }
    fail(ErrorCode::misuse,
         "the model's gradients are at another point of a step than when the capture began; launch "
         "the graph at that point, which for a whole step is after an optimizer's step for all "
         "parameters, or after Fsdp::zero_grad");
  }
}

void Model::join(Capture& capture, std::string_view call) {
  if (capture.find<CapturedModel>(this) != nullptr) return;
  if (spec_.offloads()) {
    fail(ErrorCode::misuse,
         "an offloaded model cannot be part of a CUDA graph, because the host takes its steps; "
         "leave out FsdpOptions::offload, or the graph");
  }
  if (&capture.stream() != stream_.get()) {
    fail(ErrorCode::misuse,
         "{} was called inside a capture of stream \"{}\", but the model runs on stream \"{}\"; "
         "capture the stream of FsdpOptions::stream",
         call, capture.stream().name(), built_->shards.compute.name());
  }
  if (!passes_.empty() || last_backward_) {
    fail(ErrorCode::misuse,
         "{} was called in a capture that began inside a pass, or before Fsdp::finish_backward; "
         "capture whole passes, and backward ones together with that call",
         call);
  }
  refuse_loss_scaler();
  refuse_holds();
  capture.keep(shared_from_this());
  auto& captured = capture.state<CapturedModel>(this);
  read_state(captured.before);
  captured.present = captured.before;
  // A graph gathers all that it needs, and leaves no copy behind.
  built_->gatherer.expire();
  capture.add({.finish =
                   [this, &captured] {
                     between_phases("the end of a capture").gatherer.expire();
                     read_state(captured.after);
                   },
               .undo =
                   [this, &captured] {
                     spoilt_by_.reset();
                     last_backward_.reset();
                     built_->gatherer.schedule.end_backward();
                     built_->gatherer.schedule.expire();
                     set_state(captured.before);
                   },
               .check = [this, &captured] { check_fit(captured.before, captured.present); },
               .before_launch = [this] { built_->gatherer.expire(); },
               .after_launch = [this, &captured] { set_state(captured.after); }});
}

}  // namespace meshard::detail
