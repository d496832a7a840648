#include "meshard/redistribution.hpp"

#include "tensor/mover.hpp"

namespace meshard {

using detail::Access;
using detail::Mover;

Redistribution::Redistribution(const DistTensor& source, const DistTensor& target,
                               const RedistributionOptions& options)
    : state_(Access::state(source).runtime().handle_that_retires(
          std::make_shared<Mover>(Access::state(source), Access::state(target), options))) {}

void Redistribution::run(const DistTensor& source, const DistTensor& target,
                         const MoveOptions& options, std::source_location caller) const {
  Access::state(*this).run(Access::state(source), Access::state(target),
                           Access::pointer(options.stream).get(), caller);
}

Move Redistribution::move() const { return Access::state(*this).move(); }
std::size_t Redistribution::bytes_sent() const { return Access::state(*this).bytes_sent(); }
std::size_t Redistribution::bytes_received() const { return Access::state(*this).bytes_received(); }
std::size_t Redistribution::scratch_bytes() const { return Access::state(*this).scratch_bytes(); }

void DistTensor::copy_from(const DistTensor& source, Caller caller) const {
  Mover(Access::state(source), Access::state(*this), {})
      .run(*source.state_, *state_, nullptr, caller);
}

DistTensor DistTensor::redistribute(const Layout& layout, const RedistributeOptions& options,
                                    Caller caller) const {
  DistTensor target(options.mesh.value_or(mesh()), shape(), options.dtype.value_or(dtype()), layout,
                    {.device = device()});
  target.copy_from(*this, caller);
  return target;
}

}  // namespace meshard
