#include "fsdp/grad_norm.hpp"

#include "core/access.hpp"
#include "core/rank_set.hpp"
#include "core/text.hpp"
#include "meshard/fsdp.hpp"

namespace meshard {
namespace detail {
namespace {

void check_ranks(Model& model, const GroupState& own, const GroupState& group, bool is_given) {
  const std::vector<int>& ranks = group.members().ranks;
  if (&own.runtime() != &group.runtime())
    refuse("clip_grad_norm has models or a group of different contexts");
  if (&own == &group) return;
  if ((is_given || std::ssize(ranks) == model.mesh().size()) && model.is_held_by(group)) return;
  refuse(
      "clip_grad_norm adds up over {}, but a model lies on {}; give ClipOptions::across a group "
      "that holds all the models' ranks",
      describe_ranks(ranks), describe_ranks(model.mesh().ranks()));
}

/// Collective over the group, the first time that these models are measured on it.
const Model::Joined& joined_models(std::size_t count, const ModelAt& model_at, GroupState& group) {
  std::list<Model::Joined>& known = model_at(0)->joined;
  known.remove_if([](const Model::Joined& each) {
    return std::ranges::any_of(each.models, [](const auto& model) { return model.expired(); });
  });
  for (const Model::Joined& each : known) {
    bool is_same = each.group == &group && each.models.size() == count;
    for (std::size_t index = 0; is_same && index < count; ++index) {
      is_same = each.models[index].lock().get() == model_at(index).get();
    }
    if (is_same) return each;
  }
  std::vector<std::weak_ptr<Model>> models;
  std::vector<const Clipper*> clippers;
  std::vector<JointNorm::Member> members;
  for (std::size_t index = 0; index < count; ++index) {
    Model& model = *model_at(index);
    models.push_back(model.weak_from_this());
    clippers.push_back(&model.built("clip_grad_norm").clipper);
    members.push_back({&model.blueprint(), &model.mesh()});
  }
  return known.emplace_back(Model::Joined{&group, models, clippers, JointNorm(group, members)});
}

GradNorm clip_together(std::size_t count, const ModelAt& model_at, double max_norm,
                       const ClipOptions& options) {
  if (!(max_norm > 0)) refuse("the gradients' max_norm is {}, but must be above 0", max_norm);
  if (options.norm > Norm::max) refuse("the kind of norm is unknown");
  const auto parts = [&](std::size_t index) -> Model::Built& {
    return model_at(index)->between_steps("clip_grad_norm");
  };
  Model::Built& first = parts(0);
  GroupState& group = options.across ? Access::state(options.across) : first.shards.everyone;
  for (std::size_t index = 0; index < count; ++index) {
    check_ranks(*model_at(index), parts(index).shards.everyone, group,
                static_cast<bool>(options.across));
    if (&parts(index).shards.compute != &first.shards.compute) {
      refuse("clip_grad_norm has models on different streams; give them one FsdpOptions::stream");
    }
    for (std::size_t before = 0; before < index; ++before) {
      if (model_at(before) == model_at(index)) refuse("clip_grad_norm has one model twice");
    }
  }

  const Model::Joined* joined = count > 1 || group.members().size() > model_at(0)->mesh().size()
                                    ? &joined_models(count, model_at, group)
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
  const auto model_at = [&](std::size_t index) -> const std::shared_ptr<detail::Model>& {
    if (models[index] == nullptr) detail::refuse("clip_grad_norm has a null model");
    static_cast<void>(detail::Access::state(*models[index]));
    return detail::Access::pointer(*models[index]);
  };
  return detail::clip_models(models.size(), model_at, max_norm, options, caller);
}

double GradNorm::get() const {
  if (!model_) {
    detail::fail(ErrorCode::misuse, "an empty GradNorm was read; they come from clip_grad_norm");
  }
  return model_->built("GradNorm::get").clipper.norm(number_);
}

}  // namespace meshard
