#include "meshard/group.hpp"

#include "comm/group_state.hpp"
#include "comm/runtime.hpp"
#include "core/access.hpp"
#include "core/arithmetic.hpp"

namespace meshard {

using detail::Access;
using detail::Collective;

namespace {

void submit(const Group& group, const detail::Call& call, const Stream& stream) {
  Access::state(group).submit(call, Access::pointer(stream).get());
}

}  // namespace

const std::string& Group::name() const { return Access::state(*this).members().name; }
int Group::rank() const { return Access::state(*this).members().self; }
int Group::size() const { return Access::state(*this).members().size(); }
const std::vector<int>& Group::ranks() const { return Access::state(*this).members().ranks; }

void Group::all_gather(ConstView input, View output, const GatherOptions& options,
                       std::source_location caller) const {
  submit(*this,
         {.collective = Collective::all_gather, .input = input, .output = output, .caller = caller},
         options.stream);
}

void Group::reduce_scatter(ConstView input, View output, const ReduceScatterOptions& options,
                           std::source_location caller) const {
  submit(*this,
         {.collective = Collective::reduce_scatter,
          .input = input,
          .output = output,
          .op = options.op,
          .accumulate = options.accumulate,
          .order = options.order,
          .caller = caller},
         options.stream);
}

void Group::all_reduce(ConstView input, View output, const ReduceOptions& options,
                       std::source_location caller) const {
  submit(*this,
         {.collective = Collective::all_reduce,
          .input = input,
          .output = output,
          .op = options.op,
          .order = options.order,
          .caller = caller},
         options.stream);
}

Buffer Group::allocate(std::size_t count, DType dtype, const AllocateOptions& options) const {
  detail::GroupState& state = Access::state(*this);
  const detail::SetupTurn turn = state.runtime().take_setup_turn();
  state.setup().all_or_none("allocate", [&] {
    if (count > detail::kMaxCount) {
      detail::refuse("rank {}: cannot allocate {} elements on {}; was the count negative?",
                     ranks()[rank()], count, state.members().describe());
    }
  });
  const Device device = options.device.value_or(state.runtime().settings().device);
  state.setup().agree("allocate", fmt::format("{} memory\n{}", name_of(device),
                                              options.symmetric ? fmt::format("symmetric, {} {}",
                                                                              count, name_of(dtype))
                                                                : "not symmetric"));
  return Access::make<Buffer>(state.transport(device).allocate(count, dtype, options.symmetric));
}

}  // namespace meshard
