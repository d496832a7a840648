#include "fsdp/model.hpp"

#include "comm/api/mesh_state.hpp"
#include "core/access.hpp"

namespace meshard::detail {

Model::Built::Built(const ModelSpec& spec, const Mesh& mesh, Communicator& all,
                    DeviceStream& compute)
    : shards(spec, mesh, all, compute),
      clipper(shards),
      grad_check(shards),
      gatherer(shards),
      reducer(shards) {}

Model::Model(Mesh mesh, const FsdpOptions& options)
    : mesh_(std::move(mesh)),
      stream_(Access::pointer(options.stream)),
      spec_(Access::state(mesh_).shape, Access::state(mesh_).own_position(), options) {
  if (!stream_) return;
  if (stream_->device() == Device::host) {
    refuse(
        "the model's stream \"{}\" is a host stream, but passes on the host compute on the calling "
        "thread; leave FsdpOptions::stream out",
        stream_->name());
  }
  if (!Access::state(mesh_).environment->device().owns(*stream_)) {
    refuse("the model's stream \"{}\" comes from another context", stream_->name());
  }
}

// An exception that unwinds a model must not wait for its prefetches. Dropping them would fail the
// group, or not, by timing. They use only the model's own memory, so the context takes that over.
std::shared_ptr<Model> Model::make(const Mesh& mesh, const FsdpOptions& options) {
  return Access::state(mesh).environment->handle_that_retires(
      std::make_shared<Model>(mesh, options));
}

ModelSpec& Model::before_build(std::string_view call) {
  if (built_) fail(ErrorCode::misuse, "{} was called after Fsdp::build", call);
  return spec_;
}

Model::Built& Model::built(std::string_view call) {
  if (!built_) fail(ErrorCode::misuse, "{} was called before Fsdp::build", call);
  return *built_;
}

Model::Built& Model::running(std::string_view call) {
  built(call).shards.everyone.environment().check_running();
  if (spoilt_by_) {
    fail(ErrorCode::misuse,
         "{} was called after the backward pass of {} threw or lost its LossScaler, which left the "
         "gradients incomplete; if that happened on all ranks, call Fsdp::zero_grad to go on",
         call, label(*spoilt_by_));
  }
  check_capture(call);
  return *built_;
}

void Model::check_capture(std::string_view call) {
  if (Capture* capture = built_->shards.compute.capture(call)) join(*capture, call);
}

Model::Built& Model::between_passes(std::string_view call) {
  if (!passes_.empty()) {
    fail(ErrorCode::misuse, "{} was called inside a pass of {}; call it after that pass", call,
         label(passes_.back().unit));
  }
  return running(call);
}

Model::Built& Model::between_phases(std::string_view call) {
  Built& parts = between_passes(call);
  if (last_backward_) {
    fail(ErrorCode::misuse,
         "{} was called while the gradients of {} are still being reduced; call "
         "Fsdp::finish_backward first",
         call, label(*last_backward_));
  }
  return parts;
}

Model::Built& Model::between_steps(std::string_view call) {
  Built& parts = between_phases(call);
  if (const std::optional<int> unit = unreduced_) {
    fail(ErrorCode::misuse,
         "{} was called while the gradients of {} are not fully reduced; end the last microbatch "
         "with GradSync::all and Fsdp::finish_backward",
         call, label(*unit));
  }
  return parts;
}

void Model::build() {
  constexpr std::string_view kBuilding = "building an FSDP model";
  Environment& environment = *Access::state(mesh_).environment;
  const SetupLock setting_up = environment.lock_setup();
  const Traced range(trace(), "Fsdp::build");
  const std::string description = before_build("Fsdp::build").describe();
  DeviceStream& compute = stream_ ? *stream_ : environment.device().caller_stream();
  compute.refuse_capture("Fsdp::build");
  // A step communicates on this group. The world would be shared with other threads' models, so it
  // serves only a mesh of several axes, for which a group of all ranks would be one more.
  Communicator& all = mesh_.axes().size() == 1 ? group_along(mesh_, {mesh_.axes()[0].name})
                                               : *union_group(mesh_, mesh_);
  all.bootstrap().agree(kBuilding, description);
  environment.release_retired();
  std::unique_ptr parts = std::make_unique<Built>(spec_, mesh_, all, compute);
  tensors_ = make_pass_tensors(*this, compute.device());
  passes_.reserve(16);
  built_ = std::move(parts);
  if (environment.log().shows(LogLevel::info) && all.members().self == 0) {
    environment.log().write(LogLevel::info, "{}", built_->shards.plan.describe(spec_).c_str());
  }
}

bool Model::is_held_by(const Communicator& group) const {
  Environment& environment = *Access::state(mesh_).environment;
  if (&group.environment() != &environment) return false;
  const std::vector<int>& ranks = group.members().ranks;
  return ranks.size() == environment.topology().node_of.size() ||
         std::ranges::all_of(mesh_.ranks(), [&](int rank) {
           return std::ranges::find(ranks, rank) != ranks.end();
         });
}

void Model::begin_collective_call(Caller caller) {
  if (!built_) return;
  built_->shards.caller = caller;
  for (Communicator* group : built_->shards.groups) group->withdraw_refusal();
}

void Model::announce_if_refused(const Error& error) {
  if (!built_ || (error.code() != ErrorCode::invalid_argument && error.code() != ErrorCode::misuse))
    return;
  for (Communicator* group : built_->shards.groups) group->announce_refusal(error);
}

void Model::begin_pass(int unit, bool backward) {
  Built& parts = running(backward ? "Unit::backward" : "Unit::forward");
  parts.gatherer.begin_pass(unit, backward);
  if (backward) {
    try {
      parts.reducer.before_pass(unit);
    } catch (...) {
      parts.gatherer.schedule.end_pass(unit, backward);
      throw;
    }
    last_backward_ = unit;
    mark_gradients_changed();
  }
  // From here, so that a gap in the timeline is time spent waiting for the parameters.
  passes_.push_back({unit, backward,
                     trace().open(backward ? "backward" : "forward", spec_.units()[unit].name),
                     parts.shards.caller});
}

// If this throws, the pass is still open, and is dropped.
void Model::end_pass() {
  const auto [unit, backward, range, caller] = passes_.back();
  built_->shards.caller = caller;
  check_capture("the end of a pass");
  if (backward && !spoilt_by_) built_->reducer.after_pass(unit);
  built_->gatherer.schedule.end_pass(unit, backward);
  passes_.pop_back();
  trace().close(range);
}

// NOLINTNEXTLINE(bugprone-exception-escape): the mesh of a model is never empty.
void Model::drop_pass() noexcept {
  const auto [unit, backward, range, caller] = passes_.back();
  if (backward && !spoilt_by_) spoilt_by_ = unit;
  built_->gatherer.schedule.end_pass(unit, backward);
  passes_.pop_back();
  trace().close(range);
}

Trace& Model::trace() const { return Access::state(mesh_).environment->trace(); }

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
         label(passes_.back().unit), wanted.name);
  }
  const bool enqueues_zeroing = !overwrite && !reducer.touched(param);
  if (enqueues_zeroing || built_->shards.device.is_capturing())
    check_capture(overwrite ? "Pass::grad_to_overwrite" : "Pass::grad");
  return reducer.grad(param, /*zero=*/!overwrite);
}

void Model::set_trainable(int param, bool trainable) {
  if (!built_) {
    spec_.set_trainable(param, trainable);
    return;
  }
  Shards& shards = between_steps("Param::set_trainable").shards;
  shards.compute.refuse_capture("Param::set_trainable");
  const SetupLock setting_up = shards.everyone.environment().lock_setup();
  shards.everyone.bootstrap().agree(
      "freezing or unfreezing",
      spec_.params()[param].name + (trainable ? " trains" : " is frozen"));
  const int bucket = shards.plan.params[param].bucket;
  if (trainable && !shards.plan.buckets[bucket].has_grads) give_gradients(bucket);
  if (!trainable) {
    shards.kernels.zero(shards.compute, shards.grad(param));
    built_->reducer.mark_zeroed(param);
    if (spec_.params()[param].trainable) frozen_since_build.insert(param);
  }
  spec_.set_trainable(param, trainable);
  built_->clipper.list_pieces();
}

void Model::give_gradients(int bucket) {
  Shards& shards = built_->shards;
  const Plan before = shards.plan;
  try {
    shards.plan.give_gradients(spec_, bucket);
    built_->reducer.provide();
    shards.provide_grads();
  } catch (...) {
    shards.plan = before;
    throw;
  }
}

void Model::finish_backward() {
  Built& parts = between_passes("Fsdp::finish_backward");
  parts.reducer.finish();
  parts.gatherer.schedule.end_backward();
  if (parts.reducer.sync == GradSync::all) {
    unreduced_.reset();
    parts.gatherer.expire();
  } else if (last_backward_) {
    // Another microbatch follows, with the same values.
    unreduced_ = last_backward_;
  }
  mark_gradients_changed();
  ++phases_;
  last_backward_.reset();
}

void Model::zero_grad() {
  if (passes_.empty() && spoilt_by_) {
    // Or this rank's next step would be reduced with the others' present one.
    built_->shards.everyone.bootstrap().agree(
        "Fsdp::zero_grad after an exception",
        fmt::format("dropped the gradients of {} in phase {}", label(*spoilt_by_), phases_ + 1));
    spoilt_by_.reset();
  }
  Built& parts = between_passes("Fsdp::zero_grad");
  parts.reducer.zero();
  if (last_backward_ || unreduced_) {
    parts.gatherer.schedule.end_backward();
    parts.gatherer.expire();
  }
  measured_by = {};
  parts.grad_check.forget();
  last_backward_.reset();
  unreduced_.reset();
}

void Model::mark_gradients_changed() {
  if (verdict != Verdict::no_scaler) verdict = Verdict::awaited;
  measured_by = {};
  built_->grad_check.forget();
}

void Model::spoil_unreduced() noexcept {
  if (!spoilt_by_) spoilt_by_ = last_backward_ ? last_backward_ : unreduced_;
}

GradNorm Model::name_norm(std::shared_ptr<Model> model, std::uint64_t number) {
  GradNorm norm;
  norm.model_ = std::move(model);
  norm.number_ = number;
  return norm;
}

Model& model_of(const std::shared_ptr<Model>& model) {
  if (!model) {
    fail(ErrorCode::misuse,
         "an empty Unit or Param was used; they come from Fsdp::add_unit and Unit::add");
  }
  return *model;
}

int ParamAccess::index_in(const std::shared_ptr<Model>& model, const Param& param) {
  if (&model_of(model) != &model_of(param.model_)) {
    fail(ErrorCode::misuse, "the parameter \"{}\" belongs to another model", param.name());
  }
  return param.index_;
}

}  // namespace meshard::detail
