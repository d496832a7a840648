#include <map>

#include "comm/api/mesh_state.hpp"
#include "fsdp/model.hpp"
#include "tensor/tensor_state.hpp"

namespace meshard::detail {
namespace {

std::function<View()> lender_of(Model& model, int param, bool of_grad) {
  return [owner = model.weak_from_this(), param, of_grad] {
    const std::shared_ptr<Model> alive = owner.lock();
    if (!alive) fail(ErrorCode::misuse, "a parameter's tensor was used after its model had ended");
    return of_grad ? alive->grad(param, /*overwrite=*/false) : alive->value(param);
  };
}

}  // namespace

std::vector<DistTensor> make_pass_tensors(Model& model, Device device) {
  const ModelSpec& spec = model.spec();
  const Roles roles(spec);
  const Mesh& whole = model.mesh();
  std::map<Axes, Mesh> meshes = {
      {{}, mesh_of_one(whole, Access::state(whole).environment->topology().rank)}};
  std::vector<DistTensor> tensors;
  for (int index = 0; index < std::ssize(spec.params()); ++index) {
    const ModelSpec::Param& param = spec.params()[index];
    const Axes axes = roles.tensor_axes(index);
    if (!meshes.contains(axes)) meshes.emplace(axes, whole.submesh(axes));

    auto value = std::make_shared<TensorState>(meshes.at(axes), param.shape, param.layout,
                                               param.policy.param, device);
    value->lender = lender_of(model, index, /*of_grad=*/false);
    value->read_only_because = fmt::format(
        "the gathered copy of \"{}\" is read-only; write to Param::shard, or use Param::fill",
        param.name);
    tensors.push_back(Access::make<DistTensor>(std::move(value)));

    Layout terms = param.layout;
    for (const std::string& axis : param.partial_axes) terms = terms.with_partial(axis);
    auto grad = std::make_shared<TensorState>(meshes.at(axes), param.shape, terms,
                                              param.policy.grad, device);
    grad->lender = lender_of(model, index, /*of_grad=*/true);
    tensors.push_back(Access::make<DistTensor>(std::move(grad)));
  }
  return tensors;
}

}  // namespace meshard::detail
