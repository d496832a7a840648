#include "meshard/fsdp.hpp"

#include "core/access.hpp"
#include "fsdp/model.hpp"
#include "layout/boxes.hpp"

namespace meshard {

using detail::Access;

namespace {

Group shard_group(const Mesh& mesh, std::vector<std::string> axes) {
  if (axes.empty()) {
    for (const Axis& axis : mesh.axes()) axes.push_back(axis.name);
  }
  return mesh.group(axes);
}

}  // namespace

Fsdp::Fsdp(const Mesh& mesh, const FsdpOptions& options)
    : state_(detail::Model::make(shard_group(mesh, options.shard), options)) {}

Unit Fsdp::add_unit(const std::string& name, const UnitOptions& options) {
  return {state_, Access::state(*this).before_build("Fsdp::add_unit").add_unit(name, options)};
}

void Fsdp::build() { Access::state(*this).build(); }
void Fsdp::finish_backward() { Access::state(*this).finish_backward(); }
void Fsdp::invalidate() { Access::state(*this).invalidate("Fsdp::invalidate"); }

void Fsdp::before_load() {
  Access::state(*this).invalidate("load");
  // A load writes from another stream than the model's.
  state_->built("load").compute.synchronize();
}

GradNorm Fsdp::clip_grad_norm(double max_norm) {
  return {state_, Access::state(*this).clip_grad_norm(max_norm)};
}

double GradNorm::get() const {
  if (!model_) {
    detail::fail(ErrorCode::misuse,
                 "an empty GradNorm was read; they come from Fsdp::clip_grad_norm");
  }
  return model_->grad_norm(number_);
}

void Fsdp::zero_grad() {
  const detail::Shards& shards = Access::state(*this).between_steps("Fsdp::zero_grad");
  shards.kernels.zero(shards.compute, shards.grads->view());
}

std::vector<Param> Fsdp::params() const {
  const auto count = static_cast<int>(Access::state(*this).blueprint().params().size());
  std::vector<Param> all;
  all.reserve(count);
  for (int index = 0; index < count; ++index) all.push_back({state_, index});
  return all;
}

FsdpMemory Fsdp::memory() const { return Access::state(*this).built("Fsdp::memory").plan.memory; }

std::vector<StateEntry> Fsdp::state_entries() {
  static_cast<void>(Access::state(*this).between_steps("load, or Fsdp::state_entries,"));
  std::vector<StateEntry> entries;
  for (const Param& param : params()) {
    const View shard = param.shard();
    const detail::FlatRange range{.begin = param.shard_offset(),
                                  .count = static_cast<std::int64_t>(shard.count())};
    entries.push_back({.name = param.name(),
                       .shape = param.shape(),
                       .boxes = detail::boxes_of_range(param.shape(), range),
                       .data = shard});
  }
  return entries;
}

}  // namespace meshard
