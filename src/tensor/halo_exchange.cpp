#include "meshard/halo_exchange.hpp"

#include "tensor/halo.hpp"

namespace meshard {

using detail::Access;
using detail::Halo;

namespace {

detail::DeviceStream* stream_of(const CallOptions& options) {
  return Access::pointer(options.stream).get();
}

/// The plan that a tensor keeps for its own calls.
Halo& own_plan(const DistTensor& tensor) {
  std::shared_ptr<Halo>& plan = Access::state(tensor).halo;
  if (!plan) plan = std::make_shared<Halo>(tensor);
  return *plan;
}

}  // namespace

HaloExchange::HaloExchange(Fields fields) : state_(std::make_shared<Halo>(fields)) {}

void HaloExchange::fill(Fields fields, const CallOptions& options, Caller caller) const {
  Access::state(*this).run(fields, Halo::Way::fill, stream_of(options), caller);
}

void HaloExchange::add(Fields fields, const CallOptions& options, Caller caller) const {
  Access::state(*this).run(fields, Halo::Way::add, stream_of(options), caller);
}

void HaloExchange::begin_fill(Fields fields, const CallOptions& options, Caller caller) const {
  Access::state(*this).begin(fields, Halo::Way::fill, stream_of(options), caller);
}

void HaloExchange::begin_add(Fields fields, const CallOptions& options, Caller caller) const {
  Access::state(*this).begin(fields, Halo::Way::add, stream_of(options), caller);
}

void HaloExchange::finish(const CallOptions& options, Caller caller) const {
  Access::state(*this).finish(stream_of(options), caller);
}

const std::vector<int>& HaloExchange::neighbors() const { return Access::state(*this).neighbors(); }
std::size_t HaloExchange::bytes_sent() const { return Access::state(*this).bytes_sent(); }

void DistTensor::fill_ghosts(Caller caller) const {
  own_plan(*this).run(*this, Halo::Way::fill, nullptr, caller);
}
void DistTensor::add_ghosts(Caller caller) const {
  own_plan(*this).run(*this, Halo::Way::add, nullptr, caller);
}

}  // namespace meshard
