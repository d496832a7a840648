// The public call around SharedGrad: its checks, and the sums that have been prepared.

#include "core/access.hpp"
#include "fsdp/model.hpp"

namespace meshard {
namespace detail {
namespace {

constexpr std::string_view kSumShared = "sum_shared_grad";

/// Collective, the first time.
const SharedGrad& prepared_sum(std::size_t count, const ModelAt& model_at, std::string_view name,
                               Communicator& across) {
  std::list<Model::SharedSum>& known = model_at(0)->shared_sums;
  known.remove_if([](const Model::SharedSum& each) { return each.models.has_expired(); });
  for (const Model::SharedSum& each : known) {
    if (each.group.get() == &across && each.name == name && each.models.equals(count, model_at))
      return each.sum;
  }
  std::vector<SharedGrad::Member> members;
  for (std::size_t index = 0; index < count; ++index) {
    Model& model = *model_at(index);
    if (!model.is_held_by(across)) {
      refuse("{} needs a group with all ranks of the model's mesh, but {} lacks some", kSumShared,
             across.members().describe());
    }
    members.push_back({&model.built(kSumShared).shards, &model.mesh()});
  }
  const std::string kept(name);
  return known
      .emplace_back(Model::SharedSum{
          across.share(), kept, {count, model_at}, SharedGrad(members, across, kept)})
      .sum;
}

void sum_shared(std::size_t count, const ModelAt& model_at, std::string_view name,
                Communicator& across, Caller caller) {
  check_together(kSumShared, count, model_at);
  const SharedGrad& sum = prepared_sum(count, model_at, name, across);
  std::size_t trainable = 0;
  for (const SharedGrad::Holder& holder : sum.holders()) {
    trainable += holder.shards->spec.params()[holder.param].trainable ? 1 : 0;
    if (!model_at(holder.model)->built(kSumShared).reducer.is_shared_sum(holder.param)) continue;
    fail(ErrorCode::misuse,
         "the gradient of \"{}\" has been summed across its stages already, and would count twice; "
         "call {} once a step, after the last microbatch",
         name, kSumShared);
  }
  if (trainable == 0) return;
  if (trainable < sum.holders().size()) refuse("\"{}\" is frozen on only some of its stages", name);
  sum.run(caller);
  for (const SharedGrad::Holder& holder : sum.holders()) {
    Model& model = *model_at(holder.model);
    model.built(kSumShared).reducer.mark_shared_sum(holder.param);
    model.mark_gradients_changed();
  }
}

}  // namespace
}  // namespace detail

void sum_shared_grad(std::span<Fsdp* const> models, std::string_view name, const Group& across,
                     Caller caller) {
  if (models.empty()) detail::refuse("{} needs at least one model", detail::kSumShared);
  const detail::ModelAt model_at = detail::models_of(models);
  model_at(0)->collectively(caller, [&] {
    detail::sum_shared(models.size(), model_at, name, detail::Access::state(across), caller);
  });
}

}  // namespace meshard
