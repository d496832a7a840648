#include "meshard/unit.hpp"

#include "core/fail.hpp"
#include "fsdp/model.hpp"

namespace meshard {
namespace {

using detail::Model;

Model& model_of(const std::shared_ptr<Model>& model) {
  if (!model) {
    detail::fail(ErrorCode::misuse,
                 "an empty Unit or Param was used; they come from Fsdp::add_unit and Unit::add");
  }
  return *model;
}

/// The model that a unit or pass has in common with a parameter.
Model& common_model(const std::shared_ptr<Model>& own, const Param& param,
                    const std::shared_ptr<Model>& of_param) {
  if (own != of_param) {
    detail::fail(ErrorCode::misuse, "the parameter \"{}\" belongs to another model", param.name());
  }
  return model_of(own);
}

}  // namespace

const std::string& Param::name() const {
  return model_of(model_).blueprint().params()[index_].name;
}
const Shape& Param::shape() const { return model_of(model_).blueprint().params()[index_].shape; }

View Param::shard() const {
  const detail::Shards& shards = model_of(model_).built("Param::shard");
  return shards.of_param(*shards.values, index_);
}

View Param::shard_grad() const {
  const detail::Shards& shards = model_of(model_).between_steps("Param::shard_grad");
  return shards.of_param(*shards.grads, index_);
}

std::int64_t Param::shard_offset() const {
  return static_cast<std::int64_t>(
      model_of(model_).built("Param::shard_offset").piece(index_).param_offset);
}

Pass::Pass(std::shared_ptr<Model> model, int unit, bool backward) : model_(std::move(model)) {
  model_of(model_).begin_pass(unit, backward);
}

Pass::~Pass() {
  if (!finished_) model_->drop_pass();
}

void Pass::finish() {
  model_->end_pass();
  finished_ = true;
}

ConstView Pass::value(const Param& param) const {
  return common_model(model_, param, param.model_).value(param.index_);
}

View Pass::grad(const Param& param) const {
  return common_model(model_, param, param.model_).grad(param.index_, /*overwrite=*/false);
}

View Pass::grad_to_overwrite(const Param& param) const {
  return common_model(model_, param, param.model_).grad(param.index_, /*overwrite=*/true);
}

const std::string& Unit::name() const { return model_of(model_).blueprint().units()[index_].name; }

Param Unit::add(const std::string& name, const Shape& shape) const {
  return {model_, model_of(model_).before_build("Unit::add").add_param(index_, name, shape)};
}

void Unit::uses(const Param& param) const {
  common_model(model_, param, param.model_).before_build("Unit::uses").tie(index_, param.index_);
}

}  // namespace meshard
