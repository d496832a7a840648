#include "meshard/unit.hpp"

#include "fsdp/model.hpp"

namespace meshard {

using detail::model_of;
using detail::ParamAccess;

Pass::Pass(std::shared_ptr<detail::Model> model, int unit, bool backward, Caller caller)
    : model_(std::move(model)), unit_(unit), backward_(backward) {
  model_of(model_).collectively(caller, [&] { model_->begin_pass(unit, backward); });
}

Pass::~Pass() {
  if (!finished_) model_->drop_pass();
}

void Pass::finish() {
  model_->end_pass();
  finished_ = true;
}

int Pass::checked(const Param& param, bool for_grad) const {
  const int index = ParamAccess::index_in(model_, param);
  const detail::ModelSpec& spec = model_->spec();
  const std::string& label = spec.units()[unit_].label;
  if (!spec.can_use(unit_, index)) {
    detail::fail(
        ErrorCode::misuse,
        "a pass of {} asked for \"{}\", which belongs to {}; to share it, call Unit::uses before "
        "Fsdp::build",
        label, param.name(), spec.units()[spec.params()[index].unit].label);
  }
  if (for_grad && !backward_) {
    detail::fail(
        ErrorCode::misuse,
        "a forward pass of {} asked for the gradient of \"{}\"; only backward passes have one",
        label, param.name());
  }
  return index;
}

ConstView Pass::value(const Param& param) const {
  return model_->value(checked(param, /*for_grad=*/false));
}

View Pass::grad(const Param& param) const {
  return model_->grad(checked(param, /*for_grad=*/true), /*overwrite=*/false);
}

View Pass::grad_to_overwrite(const Param& param) const {
  return model_->grad(checked(param, /*for_grad=*/true), /*overwrite=*/true);
}

const DistTensor& Pass::tensor(const Param& param) const {
  return model_->tensor(checked(param, /*for_grad=*/false), /*of_grad=*/false);
}

const DistTensor& Pass::grad_tensor(const Param& param) const {
  static_cast<void>(grad(param));
  return model_->tensor(ParamAccess::index_in(model_, param), /*of_grad=*/true);
}

const std::string& Unit::name() const { return model_of(model_).spec().units()[index_].name; }

Param Unit::add(const std::string& name, const Shape& shape, const ParamOptions& options) const {
  return ParamAccess::make(
      model_, model_of(model_).before_build("Unit::add").add_param(index_, name, shape, options));
}

void Unit::uses(const Param& param, const std::string& name) const {
  const int index = ParamAccess::index_in(model_, param);
  model_->before_build("Unit::uses").tie(index_, index, name);
}

void Unit::gather(Caller caller) const {
  model_of(model_).collectively(caller, [&] { model_->hold(index_); });
}

void Unit::release() const { model_of(model_).release(index_); }

}  // namespace meshard
