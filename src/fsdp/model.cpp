#include "fsdp/model.hpp"

#include <exception>

#include "core/access.hpp"

namespace meshard::detail {

Model::Scheduler::Scheduler(const Blueprint& blueprint, GroupState& group, DeviceStream& compute)
    : shards(blueprint, group, compute), clipper(shards), gatherer(shards), reducer(shards) {}

Model::Model(Group group, const FsdpOptions& options)
    : group_(std::move(group)), stream_(Access::pointer(options.stream)), blueprint_(options) {
  if (!stream_) return;
  if (stream_->device() == Device::host) {
    refuse(
        "the model's stream \"{}\" is a host stream, but passes on the host compute on the calling "
        "thread; leave FsdpOptions::stream out",
        stream_->name());
  }
  if (!Access::state(group_).runtime().device().owns(*stream_)) {
    refuse("the model's stream \"{}\" comes from another context", stream_->name());
  }
}

// An exception that unwinds a model must not wait for its prefetches. Dropping them would fail the
// group, or not, by timing. They use only the model's own memory, so the runtime takes that over.
std::shared_ptr<Model> Model::make(const Group& group, const FsdpOptions& options) {
  return Access::state(group).runtime().handle_that_retires(
      std::make_shared<Model>(group, options));
}

Blueprint& Model::before_build(std::string_view call) {
  if (scheduler_) fail(ErrorCode::misuse, "{} was called after Fsdp::build", call);
  return blueprint_;
}

Shards& Model::built(std::string_view call) {
  if (!scheduler_) fail(ErrorCode::misuse, "{} was called before Fsdp::build", call);
  return scheduler_->shards;
}

Model::Scheduler& Model::between_passes(std::string_view call) {
  built(call).group.runtime().check_running();
  scheduler_->shards.compute.refuse_capture(call);
  if (in_pass_) {
    fail(ErrorCode::misuse, "{} was called inside a pass of {}; call it after that pass", call,
         label(pass_.unit));
  }
  if (spoilt_) {
    fail(ErrorCode::misuse,
         "{} was called after the backward pass of {} threw, which left the gradients incomplete; "
         "make a new model",
         call, label(pass_.unit));
  }
  return *scheduler_;
}

Shards& Model::between_steps(std::string_view call) {
  Scheduler& scheduler = between_passes(call);
  if (in_backward_) {
    fail(ErrorCode::misuse,
         "{} was called while gradients are still being reduced; call Fsdp::finish_backward first",
         call);
  }
  return scheduler.shards;
}

void Model::build() {
  GroupState& group = Access::state(group_);
  const SetupTurn turn = group.runtime().take_setup_turn();
  DeviceStream& compute = stream_ ? *stream_ : group.runtime().device().caller_stream();
  compute.refuse_capture("Fsdp::build");
  group.setup().agree("building an FSDP model", before_build("Fsdp::build").describe());
  group.runtime().release_retired();
  scheduler_ = std::make_unique<Scheduler>(blueprint_, group, compute);
  if (const Log& log = group.runtime().log(); log.shows(LogLevel::info) && group_.rank() == 0) {
    log.write(LogLevel::info, "{}", scheduler_->shards.plan.describe(blueprint_));
  }
}

void Model::begin_pass(int unit, bool backward) {
  Scheduler& scheduler = between_passes(backward ? "Unit::backward" : "Unit::forward");
  scheduler.gatherer.prepare(unit, backward ? -1 : 1);
  if (backward) {
    in_backward_ = true;
    scheduler.reducer.before_pass(unit);
  }
  pass_ = {.unit = unit, .backward = backward};
  in_pass_ = true;
}

void Model::end_pass() {
  // The reduction would be captured. If this throws, the pass counts as dropped.
  scheduler_->shards.compute.refuse_capture("the end of a pass");
  in_pass_ = false;
  if (pass_.backward) scheduler_->reducer.after_pass(pass_.unit);
}

void Model::drop_pass() noexcept {
  in_pass_ = false;
  spoilt_ = pass_.backward;
}

void Model::check_access(int param) const {
  if (blueprint_.can_use(pass_.unit, param)) return;
  const Blueprint::Param& wanted = blueprint_.params()[param];
  fail(ErrorCode::misuse,
       "a pass of {} asked for \"{}\", which belongs to {}; to share it, call Unit::uses before "
       "Fsdp::build",
       label(pass_.unit), wanted.name, label(wanted.unit));
}

ConstView Model::value(int param) {
  check_access(param);
  const Plan::Param& place = scheduler_->shards.plan.params[param];
  return scheduler_->gatherer.gathered(blueprint_.params()[param].unit)
      .slice(place.offset, place.count);
}

View Model::grad(int param, bool overwrite) {
  check_access(param);
  const std::string& name = blueprint_.params()[param].name;
  if (!pass_.backward) {
    fail(ErrorCode::misuse,
         "a forward pass of {} asked for the gradient of \"{}\"; only backward passes have one",
         label(pass_.unit), name);
  }
  if (overwrite && scheduler_->reducer.touched(param)) {
    fail(ErrorCode::misuse,
         "a pass of {} would overwrite the gradient of \"{}\", which already has a part; use "
         "Pass::grad and add to it",
         label(pass_.unit), name);
  }
  // Its zeroing would be captured, and replayed with every launch of the graph.
  if (!overwrite && !scheduler_->reducer.touched(param)) {
    scheduler_->shards.compute.refuse_capture("Pass::grad");
  }
  return scheduler_->reducer.grad(param, /*zero=*/!overwrite);
}

void Model::finish_backward() {
  Scheduler& scheduler = between_passes("Fsdp::finish_backward");
  scheduler.reducer.finish();
  scheduler.gatherer.expire();
  in_backward_ = false;
}

std::uint64_t Model::clip_grad_norm(double max_norm) {
  static_cast<void>(between_steps("Fsdp::clip_grad_norm"));
  if (!(max_norm > 0)) refuse("the gradients' max_norm is {}, but must be above 0", max_norm);
  return scheduler_->clipper.clip(max_norm);
}

void Model::invalidate(std::string_view call) { between_passes(call).gatherer.expire(); }

}  // namespace meshard::detail
