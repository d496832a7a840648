#include "meshard/redistribution.hpp"

#include "comm/api/mesh_groups.hpp"
#include "tensor/mover.hpp"

namespace meshard {

using detail::Access;
using detail::Mover;

namespace {

void on_all_or_none(const Mesh& source, const Mesh& target, const std::function<void()>& step) {
  const detail::SetupLock setting_up = Access::state(source).runtime->lock_setup();
  detail::GroupState* participants = detail::union_group(source, target);
  participants != nullptr ? participants->bootstrap().all_or_none("redistributing a tensor", step)
                          : step();
}

}  // namespace

Redistribution::Redistribution(const DistTensor& source, const DistTensor& target,
                               const RedistributionOptions& options) {
  detail::Runtime& runtime = Access::state(source).runtime();
  runtime.release_retired();
  state_ = runtime.handle_that_retires(
      std::make_shared<Mover>(Access::state(source), Access::state(target), options));
}

void Redistribution::run(const DistTensor& source, const DistTensor& target,
                         const CallOptions& options, Caller caller) const {
  Access::state(*this).run(Access::state(source), Access::state(target),
                           Access::pointer(options.stream).get(), caller);
}

TransferKind Redistribution::kind() const { return Access::state(*this).move(); }
std::size_t Redistribution::bytes_sent() const { return Access::state(*this).bytes_sent(); }
std::size_t Redistribution::bytes_received() const { return Access::state(*this).bytes_received(); }
std::size_t Redistribution::scratch_bytes() const { return Access::state(*this).scratch_bytes(); }

void DistTensor::copy_from(const DistTensor& source, Caller caller) const {
  Mover mover(Access::state(source), Access::state(*this), {});
  on_all_or_none(source.mesh(), mesh(),
                 [&] { mover.check(*source.state_, *state_, nullptr, caller); });
  mover.run(*source.state_, *state_, nullptr, caller);
}

DistTensor DistTensor::redistribute(const Layout& layout, const TargetOptions& options,
                                    Caller caller) const {
  const Mesh to = options.mesh ? options.mesh : mesh();
  DistTensor target;
  on_all_or_none(mesh(), to, [&] {
    target = DistTensor(to, shape(), options.dtype.value_or(dtype()), layout, {.device = device()});
  });
  target.copy_from(*this, caller);
  return target;
}

}  // namespace meshard
