#include "fsdp/grad_norm.hpp"

#include "core/access.hpp"
#include "core/rank_set.hpp"
#include "core/text.hpp"
#include "fsdp/stage_keys.hpp"
#include "meshard/fsdp.hpp"

namespace meshard {
namespace detail {
namespace {

constexpr std::string_view kClip = "clip_grad_norm";

void check_ranks(Model& model, const Communicator& own, const Communicator& group, bool is_given) {
  const std::vector<int>& ranks = group.members().ranks;
  if (&own.environment() != &group.environment())
    refuse("clip_grad_norm has models or a group of different contexts");
  if (&own == &group) return;
  if ((is_given || std::ssize(ranks) == model.mesh().size()) && model.is_held_by(group)) return;
  refuse(
      "clip_grad_norm adds up over {}, but a model lies on {}; give ClipOptions::across a group "
      "that holds all the models' ranks",
      describe_ranks(ranks), describe_ranks(model.mesh().ranks()));
}

/// Collective. Whether all ranks have this id, and it is not 0.
bool all_have(std::int64_t id, Communicator& group, Caller caller) {
  std::array bounds = {id, -id};
  const View both(bounds.data(), bounds.size());
  group.submit({.collective = Collective::all_reduce, .input = both, .output = both, .op = Op::max},
               {.subject = "the models of a gradient norm", .caller = caller}, nullptr);
  return id != 0 && bounds[0] == -bounds[1];
}

/// Collective. With `has_stages`, each rank has models of its own, and may change them alone.
const Model::Joined& joined_models(std::size_t count, const ModelAt& model_at, Communicator& group,
                                   bool has_stages, Caller caller) {
  std::list<Model::Joined>& known = model_at(0)->joined;
  known.remove_if([](const Model::Joined& each) { return each.models.has_expired(); });
  const auto found = std::ranges::find_if(known, [&](const Model::Joined& each) {
    return each.group.get() == &group && each.has_stages == has_stages &&
           each.models.equals(count, model_at);
  });
  const std::int64_t id = found != known.end() ? found->norm.id : 0;
  if (has_stages ? all_have(id, group, caller) : id != 0) return *found;
  model_at(0)->built(kClip).shards.device.refuse_capture(
      "the first clip_grad_norm of several models or stages, which allocates,");
  if (id != 0) {
    // Enqueued work may still use its memory.
    model_at(0)->built(kClip).shards.compute.synchronize();
    known.erase(found);
  }
  std::vector<const Clipper*> clippers;
  std::vector<JointNorm::Member> members;
  StageKeys keys;
  for (std::size_t index = 0; index < count; ++index) {
    Model& model = *model_at(index);
    clippers.push_back(&model.built(kClip).clipper);
    members.push_back({&model.spec(), has_stages ? keys.next(model.mesh()) : 0});
  }
  return known.emplace_back(Model::Joined{
      group.share(), has_stages, {count, model_at}, clippers, JointNorm(group, members)});
}

GradNorm clip_together(std::size_t count, const ModelAt& model_at, double max_norm,
                       const ClipOptions& options) {
  if (!(max_norm > 0)) refuse("the gradients' max_norm is {}, but must be above 0", max_norm);
  if (options.norm > Norm::max) refuse("the kind of norm is unknown");
  const auto parts = [&](std::size_t index) -> Model::Built& {
    return model_at(index)->between_steps(kClip);
  };
  Model::Built& first = parts(0);
  Communicator& group = options.across ? Access::state(options.across) : first.shards.everyone;
  for (std::size_t index = 0; index < count; ++index) {
    check_ranks(*model_at(index), parts(index).shards.everyone, group,
                static_cast<bool>(options.across));
  }
  check_together(kClip, count, model_at);

  const bool has_stages = static_cast<bool>(options.across);
  const Model::Joined* joined =
      count > 1 || has_stages
          ? &joined_models(count, model_at, group, has_stages, first.shards.caller)
          : nullptr;
  const std::array<const Clipper*, 1> alone = {&first.clipper};
  const std::uint64_t number =
      joined != nullptr
          ? first.clipper.clip(joined->clippers, &joined->norm, group, options.norm, max_norm)
          : first.clipper.clip(alone, nullptr, group, options.norm, max_norm);
  GradNorm norm = Model::name_norm(model_at(0), number);
  for (std::size_t index = 0; index < count; ++index) {
    model_at(index)->measured_by = Model::id_of(norm);
    if (joined != nullptr)
      parts(index).grad_check.take_joint_verdict(joined->norm.culprit->view(), joined->norm.names);
  }
  return norm;
}

}  // namespace

GradNorm clip_models(std::size_t count, const ModelAt& model_at, double max_norm,
                     const ClipOptions& options, Caller caller) {
  if (count == 0) refuse("clip_grad_norm needs at least one model");
  return model_at(0)->collectively(
      caller, [&] { return clip_together(count, model_at, max_norm, options); });
}

}  // namespace detail

GradNorm clip_grad_norm(std::span<Fsdp* const> models, double max_norm, const ClipOptions& options,
                        Caller caller) {
  return detail::clip_models(models.size(), detail::models_of(models), max_norm, options, caller);
}

double GradNorm::get() const {
  if (!model_) {
    detail::fail(ErrorCode::misuse, "an empty GradNorm was read; they come from clip_grad_norm");
  }
  return model_->built("GradNorm::get").clipper.norm(number_);
}

}  // namespace meshard
