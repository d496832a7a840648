#include "meshard/redistribution.hpp"

#include "comm/api/mesh_state.hpp"
#include "tensor/mover.hpp"

#include <tuple>

namespace meshard {

using detail::Access;
using detail::Mover;

namespace {

void on_all_or_none(const Mesh& source, const Mesh& target, const std::function<void()>& step) {
  const detail::SetupLock setting_up = Access::state(source).environment->lock_setup();
  const std::shared_ptr participants = detail::union_group(source, target);
  participants != nullptr ? participants->bootstrap().all_or_none("redistributing a tensor", step)
                          : step();
}

}  // namespace

Redistribution::Redistribution(const DistTensor& source, const DistTensor& target,
                               const RedistributionOptions& options) {
  detail::Environment& environment = Access::state(source).environment();
  environment.release_retired();
  state_ = environment.handle_that_retires(
      std::make_shared<Mover>(Access::state(source), Access::state(target), options));
}

void Redistribution::run(const DistTensor& source, const DistTensor& target,
                         const CallOptions& options, Caller caller) const {
  Access::state(*this).run(Access::state(source), Access::state(target),
                           Access::pointer(options.stream).get(), caller);
}

Request Redistribution::irun(const DistTensor& source, const DistTensor& target,
                             const CallOptions& options, Caller caller) const {
  Mover& mover = Access::state(*this);
  const detail::TensorState& from = Access::state(source);
  const detail::TensorState& to = Access::state(target);
  detail::DeviceStream* const after = Access::pointer(options.stream).get();
  mover.check_or_announce(from, to, after, caller);
  Request request = from.environment().start_request(
      source.device(), after,
      [&](detail::DeviceStream& own) { mover.run(from, to, &own, caller); });
  request.keep(std::tuple(*this, source, target));
  return request;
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
