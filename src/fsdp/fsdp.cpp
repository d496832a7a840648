#include "meshard/fsdp.hpp"

#include "core/access.hpp"
#include "fsdp/model.hpp"
#include "fsdp/setting_reader.hpp"

namespace meshard {

using detail::Access;

Fsdp::Fsdp(const Mesh& mesh, const FsdpOptions& options)
    : state_(detail::Model::make(mesh, options)) {}

Unit Fsdp::add_unit(const std::string& name, const UnitOptions& options) {
  return {state_, Access::state(*this).before_build("Fsdp::add_unit").add_unit(name, options)};
}

void Fsdp::add_buffer(const std::string& name, const DistTensor& tensor,
                      const ModelBufferOptions& options) {
  detail::Model& model = Access::state(*this);
  if (!options.transient) static_cast<void>(state_entry(name, tensor));
  if (!model.buffers.try_emplace(name, tensor, options.transient).second) {
    detail::refuse("the model already has a buffer \"{}\"", name);
  }
}

const DistTensor& Fsdp::buffer(const std::string& name) const {
  const auto& buffers = Access::state(*this).buffers;
  if (!buffers.contains(name)) detail::refuse("the model has no buffer \"{}\"", name);
  return buffers.at(name).tensor;
}

void Fsdp::build() { Access::state(*this).build(); }

std::vector<PieceRange> Fsdp::pieces() const { return Access::state(*this).pieces(); }

void Fsdp::enable_local_accumulation() {
  detail::Model& model = Access::state(*this);
  model.collectively({}, [&] { model.enable_local_accumulation(); });
}

void Fsdp::finish_backward(Caller caller) {
  detail::Model& model = Access::state(*this);
  const detail::Traced range(model.trace(), "Fsdp::finish_backward");
  model.collectively(caller, [&] { model.finish_backward(); });
}

void Fsdp::sum_shared_grad(std::string_view name, const Group& across, Caller caller) {
  meshard::sum_shared_grad({this}, name, across, caller);
}

void Fsdp::cancel_passes() { Access::state(*this).cancel_passes(); }
void Fsdp::zero_grad() { Access::state(*this).zero_grad(); }
void Fsdp::invalidate() {
  Access::state(*this).between_passes("Fsdp::invalidate").gatherer.invalidate();
}

void Fsdp::set_grad_sync(GradSync sync) {
  detail::Model::Built& parts = Access::state(*this).between_phases("Fsdp::set_grad_sync");
  if (sync > GradSync::none) detail::refuse("the GradSync is unknown");
  if (sync == GradSync::none && !state_->spec().options().local_accumulation) {
    detail::fail(ErrorCode::misuse,
                 "GradSync::none needs memory for unreduced gradients; make the model with "
                 "FsdpOptions::local_accumulation");
  }
  parts.reducer.sync = sync;
}

void Fsdp::set_grad_divisor(double divisor) {
  // Times a loss scale, it must still be an f32.
  if (!(divisor >= 0x1p-40 && divisor <= 0x1p60)) {
    detail::refuse("the gradients' divisor is {}, but must be from 2^-40 to 2^60", divisor);
  }
  detail::Model::Built& parts = Access::state(*this).between_steps("Fsdp::set_grad_divisor");
  parts.shards.compute.refuse_capture("Fsdp::set_grad_divisor");
  parts.reducer.sums().divisor = divisor;
}

GradNorm Fsdp::clip_grad_norm(double max_norm, const ClipOptions& options, Caller caller) {
  return meshard::clip_grad_norm({this}, max_norm, options, caller);
}

std::vector<Param> Fsdp::params() const {
  const auto count = static_cast<int>(Access::state(*this).spec().params().size());
  std::vector<Param> all;
  all.reserve(count);
  for (int index = 0; index < count; ++index)
    all.push_back(detail::ParamAccess::make(state_, index));
  return all;
}

FsdpMemory Fsdp::memory() const {
  const detail::Model::Built& parts = Access::state(*this).built("Fsdp::memory");
  FsdpMemory memory{.norms = parts.clipper.memory() + parts.grad_check.memory()};
  parts.gatherer.count_memory(memory);
  parts.reducer.count_memory(memory);
  for (const detail::Shards::Bucket& bucket : parts.shards.buckets) {
    memory.shards += detail::bytes_in(bucket.values);
    memory.shard_grads += detail::bytes_in(bucket.grads);
  }
  if (parts.shards.spec.offloads()) detail::count_as_offloaded(memory);
  return memory;
}

int Fsdp::prefetch() const {
  return Access::state(*this).built("Fsdp::prefetch").shards.plan.prefetch;
}

void Fsdp::before_load() {
  detail::Model::Built& parts = Access::state(*this).between_passes("load");
  parts.shards.compute.refuse_capture("a save or load");
  // They belong to the weights that the load replaces.
  state_->zero_grad();
  parts.gatherer.invalidate();
  // A load writes from another stream than the model's.
  parts.shards.compute.synchronize();
}

std::vector<StateEntry> Fsdp::state_entries() {
  detail::Model& model = Access::state(*this);
  model.settle_for_state();
  const detail::Shards& shards = model.built("a save or load").shards;
  std::vector<StateEntry> entries;
  for (int param = 0; param < std::ssize(model.spec().params()); ++param) {
    entries.push_back(model.entry_like(param, shards.value(param), ""));
    entries.back().is_trained =
        model.spec().params()[param].trainable || model.frozen_since_build.contains(param);
  }
  for (const auto& [name, buffer] : model.buffers) {
    if (!buffer.transient) entries.push_back(state_entry(name, buffer.tensor));
  }
  return entries;
}

std::vector<Setting> Fsdp::settings() {
  std::vector<Setting> all;
  for (const Param& param : params())
    all.push_back({param.name() + ".trainable", param.trainable() ? 1.0 : 0.0});
  return all;
}

void Fsdp::restore_settings(const std::vector<Setting>& stored) {
  const detail::SettingReader values(stored);
  detail::Model& model = Access::state(*this);
  std::map<int, bool> changed;
  for (int index = 0; index < std::ssize(model.spec().params()); ++index) {
    const detail::ModelSpec::Param& param = model.spec().params()[index];
    bool trainable = param.trainable;
    values.read(param.name + ".trainable", trainable);
    if (trainable != param.trainable) changed[index] = trainable;
  }
  if (!changed.empty()) model.set_trainable(changed);
}

}  // namespace meshard
