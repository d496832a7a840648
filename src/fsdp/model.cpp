#include "fsdp/model.hpp"

#include <cmath>
#include <exception>

#include "core/access.hpp"
#include "kernels/launch.hpp"

namespace meshard::detail {

Model::Scheduler::Scheduler(const Blueprint& blueprint, GroupState& group)
    : shards(blueprint, group),
      squared_norm(shards.device.allocate(1, DType::f64)),
      gatherer(shards),
      reducer(shards) {}

// An exception that unwinds a model must not wait for its prefetches. Dropping them would fail the
// group, or not, by timing. They use only the model's own memory, so the runtime takes that over.
std::shared_ptr<Model> Model::make(const Group& group, const FsdpOptions& options) {
  auto model = std::make_shared<Model>(group, options);
  return {model.get(), [model](Model* /*same*/) mutable {
            Runtime& runtime = Access::state(model->group_).runtime();
            if (std::uncaught_exceptions() > 0) runtime.retire(model);
            model.reset();
          }};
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
  group.setup().agree("building an FSDP model", before_build("Fsdp::build").describe());
  group.runtime().release_retired();
  scheduler_ = std::make_unique<Scheduler>(blueprint_, group);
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
  return scheduler_->reducer.grad(param, /*zero=*/!overwrite);
}

void Model::finish_backward() {
  Scheduler& scheduler = between_passes("Fsdp::finish_backward");
  scheduler.reducer.finish();
  scheduler.gatherer.expire();
  in_backward_ = false;
}

double Model::clip_grad_norm(double max_norm) {
  Shards& shards = between_steps("Fsdp::clip_grad_norm");
  if (!(max_norm > 0)) refuse("the gradients' max_norm is {}, but must be above 0", max_norm);
  const View total = scheduler_->squared_norm->view();
  const auto params = static_cast<int>(blueprint_.params().size());

  kernels::zero(shards.compute, total);
  for (int param = 0; param < params; ++param) {
    kernels::add_squares(shards.compute, shards.of_param(*shards.grads, param), total);
  }
  shards.group.submit({.collective = Collective::all_reduce,
                       .input = total,
                       .output = total,
                       .subject = "the gradient norm"},
                      shards.compute);
  for (int param = 0; param < params; ++param) {
    kernels::clip(shards.compute, shards.of_param(*shards.grads, param), total, max_norm);
  }
  return std::sqrt(total.as<double>()[0]);
}

void Model::invalidate(std::string_view call) { between_passes(call).gatherer.expire(); }

}  // namespace meshard::detail
