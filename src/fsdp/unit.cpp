#include "meshard/unit.hpp"

#include "fsdp/model.hpp"

namespace meshard {

using detail::model_of;
using detail::ParamAccess;

namespace {

void begin_on(detail::Model& model, detail::PassId pass, Caller caller) {
  model.collectively(caller, [&] { model.begin_pass(pass); });
}

void end_on(detail::Model& model, detail::PassId pass, Caller caller) {
  model.collectively(caller, [&] { model.end_pass(pass); });
}

}  // namespace

Unit::Scope::Scope(const Unit& unit, bool backward, Caller caller)
    : pass_(unit.model_, unit.index_, backward), caller_(caller) {
  begin_on(model_of(unit.model_), {unit.index_, backward}, caller);
}

Unit::Scope::~Scope() {
  if (!is_finished_) pass_.model_->drop_pass({pass_.unit_, pass_.backward_});
}

void Unit::Scope::finish() {
  end_on(*pass_.model_, {pass_.unit_, pass_.backward_}, caller_);
  is_finished_ = true;
}

int Pass::checked(const Param& param, bool for_grad) const {
  const int index = ParamAccess::index_in(model_, param);
  model_->check_open(unit_, backward_);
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

ConstView Pass::scales(const Param& param) const {
  return model_->scales(checked(param, /*for_grad=*/false));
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

Pass Unit::begin_forward(Caller caller) const {
  begin_on(model_of(model_), {.unit = index_, .backward = false, .by_calls = true}, caller);
  return {model_, index_, /*backward=*/false};
}

void Unit::end_forward(Caller caller) const {
  end_on(model_of(model_), {.unit = index_, .backward = false, .by_calls = true}, caller);
}

Pass Unit::begin_backward(Caller caller) const {
  begin_on(model_of(model_), {.unit = index_, .backward = true, .by_calls = true}, caller);
  return {model_, index_, /*backward=*/true};
}

void Unit::end_backward(Caller caller) const {
  end_on(model_of(model_), {.unit = index_, .backward = true, .by_calls = true}, caller);
}

void Unit::gather(Caller caller) const {
  model_of(model_).collectively(caller, [&] { model_->hold(index_); });
}

void Unit::release() const { model_of(model_).release(index_); }

}  // namespace meshard
