#include "comm/algorithms/gpu/gpu_backend.hpp"

#include <algorithm>
#include <cstring>

#include "core/arithmetic.hpp"
#include "device/cuda/cuda_stream.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kConnecting = "starting NCCL";

/// A new id, which one member makes and all learn.
ncclUniqueId share_id(Bootstrap& setup, const Members& members, int maker) {
  ncclUniqueId id{};
  setup.all_or_none(kConnecting, [&] {
    const ncclResult_t status = members.self == maker ? ncclGetUniqueId(&id) : ncclSuccess;
    if (status != ncclSuccess) {
      fail(ErrorCode::nccl, "rank {}: ncclGetUniqueId failed: {}", members.ranks[maker],
           describe_nccl_error(status));
    }
  });
  const std::string bytes = setup.broadcast(kConnecting, {id.internal, sizeof(id)}, maker);
  std::memcpy(id.internal, bytes.data(), sizeof(id));
  return id;
}

std::string label_of(const Members& members) {
  return fmt::format("rank {}: {}", members.ranks[members.self], members.describe());
}

/// NCCL adds 16-bit floats in their own dtype only where nothing wider is asked for, and where no
/// sum can overflow whose average would not.
DType native_dtype(const Call& call) {
  const DType input = call.input.dtype();
  const DType output = call.signature.output_dtype;
  const bool stays = input == output && (input != DType::f16 || call.op != Op::avg);
  return stays ? input : accumulator_of(input, output);
}

/// All members give the same answer, but for the calls that go in pairs.
bool has_nothing_to_do(const Call& call) {
  if (call.collective == Collective::barrier) return false;
  return call.signature.count == 0 && call.input.count() == 0 && call.output.count() == 0;
}

}  // namespace

GpuBackend::GpuBackend(NcclContext context, const Members& members, Bootstrap& setup)
    : context_(context),
      members_(members),
      bootstrap_(setup),
      slice_leaders_(members),
      compared_{members, setup.comm(), {members.self, members.size(), context.can_forward}},
      group_(connect_group(setup)),
      pairs_(connect_group(setup)),
      rail_(connect_rail(setup)),
      buffers_(context.device, context.manager, group_, setup, context.registration_for(members)) {
  set_shape({members.size(), static_cast<int>(members.nodes.size())});
  if (group_ == nullptr) return;
  staging_ = buffers_.allocate(
      std::max(context.staging_bytes, least_staging_bytes(members, slice_leaders_)), DType::u8,
      /*symmetric=*/true);
  warm_up({SumOrder::native, SumOrder::automatic});
}

// Not for every group, since this order connects each rank to one on every other node.
void GpuBackend::prepare(SumOrder order) {
  if (order == SumOrder::ordered && members_.nodes.size() > 1) warm_up({order});
}

NcclCommunicator* GpuBackend::connect(const ncclUniqueId& id, int size, int rank) {
  const Waiter::Step step(bootstrap_.waiter(), kConnecting);
  return &context_.manager.connect(id, size, rank, label_of(members_));
}

NcclCommunicator* GpuBackend::connect_group(Bootstrap& setup) {
  if (members_.size() == 1) return nullptr;
  // NCCL allocates while it starts, which must not happen beside a pending collective.
  context_.device.await_collectives();
  return connect(share_id(setup, members_, 0), members_.size(), members_.self);
}

NcclCommunicator* GpuBackend::connect_rail(Bootstrap& setup) {
  const std::vector<int>& makers = members_.nodes[0];
  if (!slice_leaders_.even || members_.nodes.size() == 1 || makers.size() == 1) return nullptr;
  std::vector<ncclUniqueId> ids;
  ids.reserve(makers.size());
  for (const int maker : makers) ids.push_back(share_id(setup, members_, maker));
  return connect(ids[members_.neighbour_index], static_cast<int>(members_.nodes.size()),
                 members_.node_of[members_.self]);
}

// NCCL connects peers at their first operation of a kind and size, and the host waits meanwhile.
void GpuBackend::warm_up(std::initializer_list<SumOrder> orders) {
  const std::size_t size = members_.size();
  const std::size_t longest = round_down(staging_->view().bytes() / 4 / size, kRowAlignment);
  std::shared_ptr<Allocation> memory;
  bootstrap_.all_or_none(kConnecting,
                         [&] { memory = context_.device.allocate(longest * size, DType::bf16); });
  DeviceStream& stream = context_.device.caller_stream();
  for (const std::size_t count : {kRowAlignment, longest}) {
    const View whole = memory->view().slice(0, count * size);
    const View own = whole.slice(members_.self * count, count);
    const auto run = [&](Collective collective, ConstView input, View output, SumOrder order) {
      TrackedCall call{{.collective = collective, .input = input, .output = output, .order = order},
                       {.subject = "its warm-up"}};
      call.sign(members_.size(), call.site);
      call.record = &context_.recorder.add(bootstrap_.waiter().scope(), call);
      launch(call, stream);
    };
    run(Collective::all_gather, own, whole, SumOrder::native);
    run(Collective::all_reduce, whole, whole, SumOrder::native);
    for (const SumOrder order : orders) run(Collective::reduce_scatter, whole, own, order);
  }
  stream.synchronize();
}

void GpuBackend::launch(const TrackedCall& call, DeviceStream& stream) {
  try {
    const OnGpu current = context_.device.use();
    cudaStream_t native = CudaStream::of(stream).native();
    if (group_ != nullptr) {
      communicate(call, native);
      return;
    }
    FlightRecorder::start(*call.record);
    if (!has_nothing_to_do(call)) {
      kernels::cuda::reduce(native, {.first = call.input,
                                     .output = call.output,
                                     .divisor = call.divisor_on(1),
                                     .accumulate = call.accumulate});
    }
    context_.recorder.finish(*call.record, {});
  } catch (...) {
    context_.recorder.give_up(*call.record);
    // Part of the call may be enqueued, and the peers go on with all of it.
    context_.manager.fail_with(current_error());
  }
}

// NCCL takes for granted that all ranks pass the same slices of registered buffers. These are the
// views that it is given, but for a rank's own part of a call in place.
std::uint64_t GpuBackend::symmetric_slices(const TrackedCall& call) const {
  const auto hash = [&](ConstView input, ConstView output) {
    return mix(mix(0, buffers_.place_of(input)), buffers_.place_of(output));
  };
  switch (call.collective) {
    case Collective::all_reduce: return hash(call.input, call.output);
    case Collective::reduce: return hash(call.input, {});
    case Collective::reduce_scatter:
      return hash(call.input, overlap(call.input, call.output) ? ConstView() : call.output);
    case Collective::all_gather:
    case Collective::shared_gather:
    case Collective::broadcast: return hash({}, call.output);
    default: return 0;
  }
}

// A call without data is compared and ordered like any other, since a peer's may have some.
void GpuBackend::communicate(const TrackedCall& call, cudaStream_t stream) {
  const bool has_work = !has_nothing_to_do(call);
  // Before the wait below, so that it overlaps the collective before.
  if (has_work && casts_into_its_slice(call)) {
    kernels::cuda::cast(stream, call.input,
                        call.output_slices(members_.size()).of(call.output, members_.self));
  }

  LaunchOrder& order = context_.device.launch_order();
  const std::lock_guard lock(order.mutex);
  // A group's own calls stay in order even so, because they share the staging memory.
  const Marker& last = context_.implicit_order ? last_call_ : order.last;
  last.hold_back(stream);
  context_.manager.begin(compared_, call, symmetric_slices(call), stream);
  const Link group{
      .manager = context_.manager, .communicator = *group_, .pairs = *pairs_, .stream = stream};
  const GpuCall work{
      .call = call, .members = members_, .group = group, .staging = staging_->view()};
  if (has_work) reduces(call.collective) ? reduce(work) : move_data(work);
  // First, so that no later call can finish before this one is seen to have finished.
  context_.manager.track(stream);
  if (context_.implicit_order) last_call_.record(stream);
  order.last.record(stream);
}

void GpuBackend::reduce(const GpuCall& reduction) {
  const Call& call = reduction.call;
  switch (algorithm_for(call)) {
    case Algorithm::nccl_sum: reduce_natively(reduction, native_dtype(call)); break;
    case Algorithm::nccl_sum_widened:
      reduce_natively(reduction, accumulator_of(call.input.dtype(), call.output.dtype()));
      break;
    case Algorithm::ordered_sum:
      reduce_in_order(reduction, slice_leaders_, /*rail=*/nullptr);
      break;
    default: reduce_in_order(reduction, slice_leaders_, rail_);
  }
}

std::shared_ptr<Allocation> GpuBackend::allocate(std::size_t count, DType dtype, bool symmetric) {
  return buffers_.allocate(count, dtype, symmetric);
}

std::shared_ptr<Allocation> GpuBackend::allocate_node_copy(std::size_t count, DType dtype) {
  return buffers_.allocate(count, dtype, /*symmetric=*/true);
}

void GpuBackend::close(bool together) noexcept {
  try {
    if (together) buffers_.deregister_all();
  } catch (...) {  // NOLINT(bugprone-empty-catch): the fleet has aborted the communicator.
  }
}

}  // namespace meshard::detail
