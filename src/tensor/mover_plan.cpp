// From a Transfer to groups, rounds and memory.

#include <algorithm>

#include "comm/api/mesh_state.hpp"
#include "core/text.hpp"
#include "tensor/mover.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kPlanning = "planning a redistribution";

// A GPU's vectors, and two cache lines.
constexpr std::size_t kAreaAlignment = 256;

void check_pairing(const TensorState& source, const TensorState& target,
                   const RedistributionOptions& options) {
  if (source.distribution.shape() != target.distribution.shape()) {
    refuse("the source has the shape [{}], but the target [{}]", join(source.distribution.shape()),
           join(target.distribution.shape()));
  }
  if (source.memory.device() != target.memory.device()) {
    refuse("the source is {} memory, but the target {} memory; copy one's part with cast",
           name_of(source.memory.device()), name_of(target.memory.device()));
  }
  check_castable(source.memory.dtype(), target.memory.dtype());
  if (options.scratch_bytes == 0U) refuse("a redistribution's scratch_bytes cannot be 0");
  if (options.order > SumOrder::native) refuse("the order of the sum is unknown");
}

std::string describe_side(std::string_view role, const TensorState& tensor) {
  const std::string lines = tensor.describe();
  std::string text;
  for (const std::string_view line : split(lines, '\n'))
    text += fmt::format("a {} with {}\n", role, line);
  return text;
}

kernels::BoxTable table_for(const Box& box, const kernels::Placing& from,
                            const kernels::Placing& to, std::size_t rounds) {
  const auto all = kernels::BoxCopy::of(box.shape, from, to);
  return {.entries = {{all, step_of(all.count, rounds)}}};
}

}  // namespace

Mover::Mover(const TensorState& source, const TensorState& target,
             const RedistributionOptions& options)
    : environment_(Access::state(source.mesh).environment),
      source_form_(source),
      target_form_(target),
      device_(source.memory.device()),
      order_(options.order) {
  const SetupLock setting_up = environment_->lock_setup();
  const std::shared_ptr participants = union_group(source.mesh, target.mesh);
  if (participants != nullptr) {
    participants->bootstrap().agree(
        kPlanning, describe_side("source", source) + describe_side("target", target) +
                       fmt::format("the order {}\n{} scratch bytes", name_of(order_),
                                   options.scratch_bytes ? std::to_string(*options.scratch_bytes)
                                                         : "the usual"));
  }
  check_pairing(source, target, options);
  last_run_ = environment_->device(device_).make_event();
  if (participants == nullptr) return;

  Transfer plan = plan_transfer(source.distribution, target.distribution, source.rank());
  count_bytes(plan, source.memory.dtype(), target.memory.dtype());
  if (!participants->bootstrap().all(kPlanning, plan.sent == 0)) {
    lay_out(plan, source, target, *participants);
    make_rounds(*participants, options.scratch_bytes, target.memory.dtype());
  }
  list_local_work(plan, source, target);
}

void Mover::count_bytes(const Transfer& plan, DType from, DType to) {
  // NCCL gathers and broadcasts in place, so in the target's dtype.
  const bool casts_first = device_ == Device::cuda && (plan.move == TransferKind::all_gather ||
                                                       plan.move == TransferKind::broadcast);
  const std::size_t moved =
      plan.reduce_axes.empty() && !casts_first ? std::min(size_of(from), size_of(to)) : size_of(to);
  const auto bytes = [&](std::int64_t all, std::int64_t terms) {
    return (terms * size_of(from)) + ((all - terms) * moved);
  };
  bytes_sent_ = bytes(plan.sent, plan.terms_sent);
  bytes_received_ = bytes(plan.received, plan.terms_received);
}

void Mover::lay_out(Transfer& plan, const TensorState& source, const TensorState& target,
                    Communicator& participants) {
  using Packed = Packing::Packed;
  move_ = plan.move;
  op_ = plan.op;
  divisor_ = plan.divisor;
  if (!plan.reduce_axes.empty() && Access::state(source.mesh).position) {
    adders_ = group_along(source.mesh, plan.reduce_axes).share();
    adders_->prepare(device_, order_, source.memory.dtype());
    terms_ = {std::move(plan.terms), adders_->members(), source, Packed::output};
  }
  if (move_ != TransferKind::all_reduce && move_ != TransferKind::reduce_scatter) {
    movers_ =
        (plan.move_axes.empty() ? participants : group_along(source.mesh, plan.move_axes)).share();
    const bool sends_results = move_ == TransferKind::reduce_and_exchange;
    sends_ = {std::move(plan.sends), movers_->members(), sends_results ? target : source,
              sends_results ? Packed::neither : Packed::output};
  }
  const Members& senders = (movers_ != nullptr ? movers_ : adders_)->members();
  receives_ = {std::move(plan.receives), senders, target, Packed::input};
  if (move_ == TransferKind::broadcast) {
    root_ = static_cast<int>(std::ranges::find(senders.ranks, source.mesh.ranks()[0]) -
                             senders.ranks.begin());
  }
}

// On one node, what is packed should still be in the cache when it is read.
std::size_t Mover::usual_budget(const Communicator& participants) const {
  constexpr std::size_t kMost = std::size_t{32} << 20;
  if (device_ != Device::host || participants.members().nodes.size() > 1) return kMost;
  const std::size_t stretches = terms_.stretches() + sends_.stretches() + receives_.stretches();
  return std::clamp(stretches << 16, std::size_t{512} << 10, kMost);
}

// A rank's sums are no longer than what it sends of them.
void Mover::make_rounds(Communicator& participants, std::optional<std::size_t> budget,
                        DType result) {
  const std::array packings = {&terms_, &sends_, &receives_};
  const bool packs = !participants.bootstrap().all(
      kPlanning,
      std::ranges::none_of(packings, [](const Packing* each) { return each->needs_scratch(1); }));
  if (packs) {
    std::size_t all = move_ == TransferKind::reduce_and_exchange ? sends_.bytes() : 0;
    for (const Packing* each : packings) all += each->needs_scratch(2) ? each->bytes() : 0;
    const std::size_t limit = budget.value_or(usual_budget(participants));
    const std::size_t wanted = all <= limit ? 1 : ceil_div(all + (all / 16), limit);
    rounds_ = participants.bootstrap().max(kPlanning, wanted);
  }

  std::array<std::size_t, 4> starts{};
  for (std::size_t area = 0; area < packings.size(); ++area) {
    starts[area + 1] = starts[area] + round_up(packings[area]->cut_into(rounds_), kAreaAlignment);
  }
  if (!packs) return;
  std::size_t sums = 0;
  terms_.for_each(0, [&](int member, std::size_t /*result*/, std::size_t count) {
    if (move_ != TransferKind::reduce_and_exchange || member != adders_->members().self) return;
    sums += count;
    results_.emplace_back();
  });
  scratch_ = participants.allocate(device_, {.count = starts.back() + (sums * size_of(result))});
  const View bytes = scratch_->view();
  for (std::size_t area = 0; area < packings.size(); ++area) {
    packings[area]->lay_on(bytes.slice(starts[area], starts[area + 1] - starts[area]));
  }
  sums_ = {bytes.slice(starts.back(), 0).data(), sums, result, device_};
}

void Mover::list_local_work(const Transfer& plan, const TensorState& source,
                            const TensorState& target) {
  if (plan.kept) {
    kept_ = table_for(*plan.kept, source.placing_of(*plan.kept), target.placing_of(*plan.kept),
                      rounds_);
  }
  if (plan.zeroes && target.count > 0) {
    zeroed_ =
        table_for(target.box, target.placing_of(target.box), target.placing_of(target.box), 1);
  }
  may_be_in_place_ =
      (move_ == TransferKind::all_reduce || (move_ == TransferKind::local && !plan.zeroes)) &&
      source.box == target.box && source.strides == target.strides &&
      source.memory.dtype() == target.memory.dtype();
}

}  // namespace meshard::detail
