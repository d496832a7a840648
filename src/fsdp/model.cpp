#include "fsdp/model.hpp"

#include "comm/api/mesh_state.hpp"
#include "core/access.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

Placement placement_of(const MeshState& mesh) {
  Placement placement{.device = mesh.environment->settings().device};
  placement.nodes.reserve(mesh.ranks.size());
  for (const int rank : mesh.ranks)
    placement.nodes.push_back(mesh.environment->topology().node_of[rank]);
  return placement;
}

}  // namespace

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
      spec_(Access::state(mesh_).shape, Access::state(mesh_).own_position(), options,
            placement_of(Access::state(mesh_))) {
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
         "{} was called after the backward pass of {} threw, was cancelled or lost its LossScaler, "
         "which left the "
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
    const auto [unit, backward, by_calls] = passes_.back().id;
    const char* const end = backward ? "Unit::end_backward first" : "Unit::end_forward first";
    fail(ErrorCode::misuse, "{} was called inside a pass of {}; call {}", call, label(unit),
         by_calls ? end : "it after that pass");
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

Trace& Model::trace() const { return Access::state(mesh_).environment->trace(); }

void Model::set_trainable(const std::map<int, bool>& flags) {
  if (!built_) {
    for (const auto& [param, trainable] : flags) spec_.set_trainable(param, trainable);
    return;
  }
  Shards& shards = between_steps("Param::set_trainable").shards;
  shards.compute.refuse_capture("Param::set_trainable");
  std::vector<std::string> changes;
  std::set<int> lacking;
  for (const auto& [param, trainable] : flags) {
    if (trainable) spec_.check_can_train(param);
    changes.push_back(spec_.params()[param].name + (trainable ? " trains" : " is frozen"));
    const int bucket = shards.plan.params[param].bucket;
    if (trainable && !shards.plan.buckets[bucket].has_grads) lacking.insert(bucket);
  }
  const SetupLock setting_up = shards.everyone.environment().lock_setup();
  shards.everyone.bootstrap().agree("freezing or unfreezing", detail::join(changes, "\n"));
  if (!lacking.empty()) give_gradients(lacking);
  for (const auto& [param, trainable] : flags) {
    if (!trainable) {
      shards.shard_kernels.zero(shards.shard_stream, shards.grad(param));
      built_->reducer.mark_zeroed(param);
      if (spec_.params()[param].trainable) frozen_since_build.insert(param);
    }
    spec_.set_trainable(param, trainable);
  }
  built_->clipper.list_pieces();
}

void Model::give_gradients(const std::set<int>& buckets) {
  Shards& shards = built_->shards;
  const Plan before = shards.plan;
  try {
    shards.plan.give_gradients(spec_, buckets);
    built_->reducer.provide();
    shards.provide_grads();
  } catch (...) {
    shards.plan = before;
    throw;
  }
}

std::vector<PieceRange> Model::pieces() const {
  const Plan plan = built_ ? built_->shards.plan : Plan(spec_);
  std::vector<int> members;
  for (const Plan::ShardGroup& group : plan.shard_groups) {
    int& member = members.emplace_back(0);
    for (const std::string& axis : group.axes)
      member = (member * spec_.mesh().size(axis)) + spec_.mesh().coordinate(spec_.position(), axis);
  }
  std::vector<PieceRange> all;
  for (int param = 0; param < std::ssize(plan.params); ++param) {
    const int member = members[plan.units[spec_.params()[param].unit].shard_group];
    const Plan::Piece piece = plan.piece(spec_, param, member);
    all.push_back(
        {static_cast<std::int64_t>(piece.part_offset), static_cast<std::int64_t>(piece.count)});
  }
  return all;
}

void Model::enable_local_accumulation() {
  constexpr std::string_view kCall = "Fsdp::enable_local_accumulation";
  const Shards& shards = between_phases(kCall).shards;
  if (spec_.options().local_accumulation) return;
  shards.compute.refuse_capture(kCall);
  const SetupLock setting_up = shards.everyone.environment().lock_setup();
  spec_.set_local_accumulation(true);
  try {
    give_gradients({});
  } catch (...) {
    spec_.set_local_accumulation(false);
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

void Model::zero_grad(int param) {
  Built& parts = between_steps("Param::zero_grad");
  parts.shards.shard_kernels.zero(parts.shards.shard_stream, parts.shards.grad(param));
  parts.reducer.mark_zeroed(param);
  measured_by = {};
  parts.grad_check.forget();
}

void Model::mark_gradients_changed() {
  if (verdict != Verdict::no_scaler) verdict = Verdict::awaited;
  measured_by = {};
  built_->grad_check.forget();
}

void Model::spoil_unreduced() noexcept {
  if (!spoilt_by_) spoilt_by_ = last_backward_ ? last_backward_ : unreduced_;
}

StateEntry Model::entry_like(int param, View data, std::string_view suffix) {
  const ModelSpec::Param& described = spec_.params()[param];
  StateEntry entry = {.name = described.name + std::string(suffix),
                      .shape = described.shape,
                      .boxes = ParamAccess::make(shared_from_this(), param).shard_boxes(),
                      .data = data,
                      .replica = mesh_.ranks()[0],
                      .is_duplicate = !built_->shards.is_first_copy[param]};
  if (suffix.empty()) entry.aliases = described.aliases;
  return entry;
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

const std::shared_ptr<Model>& owner_of(const std::vector<Param>& params, std::string_view whose) {
  if (params.empty()) refuse("{} list of parameters is empty", whose);
  return ParamAccess::model(params[0]);
}

int ParamAccess::index_in(const std::shared_ptr<Model>& model, const Param& param) {
  if (&model_of(model) != &model_of(param.model_)) {
    fail(ErrorCode::misuse, "the parameter \"{}\" belongs to another model", param.name());
  }
  return param.index_;
}

}  // namespace meshard::detail
