#include "comm/algorithms/gpu/gpu_backend.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "device/cuda/cuda_graph.hpp"

namespace meshard::detail {
namespace {

/// The dtype that NCCL adds in. That is the input's, unless the output has another dtype, or the
/// call averages f16, whose sum could overflow although the average would not.
DType native_dtype(const Call& call) {
  const DType input = call.input.dtype();
  const DType output = call.signature.output_dtype;
  const bool stays = input == output && (input != DType::f16 || call.op != Op::avg);
  return stays ? input : accumulator_of(input, output);
}

/// All members give the same answer, except in messages and calls with pair counts, where each rank
/// has counts of its own.
bool has_nothing_to_do(const Call& call) {
  if (call.collective == Collective::barrier) return false;
  return call.signature.count == 0 && call.input.count() == 0 && call.output.count() == 0;
}

}  // namespace

GpuBackend::GpuBackend(const NcclContext& context, const GroupServices& group,
                       std::shared_ptr<RankSetResources> resources)
    : context_(context),
      group_(group),
      members_(group.members),
      shared_(std::move(resources)),
      compared_{members_, group.channel->serial(), *shared_->channel, shared_->tree} {
  set_shape({.ranks = members_.size(), .nodes = static_cast<int>(members_.nodes.size())});
}

// NCCL connects peers at their first operation of a kind and size, and the host waits meanwhile. So
// this makes a short and a long call of each kind.
void GpuBackend::prepare(SumOrder order, DType dtype) {
  context_.device.refuse_capture("Group::connect");
  const View nothing(nullptr, 0, dtype, Device::cuda);
  Algorithm sum =
      algorithm_for({.collective = Collective::reduce_scatter, .input = nothing, .order = order});
  if (sum == Algorithm::nccl_sum_widened) sum = Algorithm::nccl_sum;
  if (sum == Algorithm::local_copy || std::ranges::count(shared_->prepared, sum) > 0) return;
  if (sum == Algorithm::nccl_sum) order = SumOrder::native;

  const std::size_t size = members_.size();
  const std::size_t longest = round_down(shared_->staging_bytes / 8 / size, kRowAlignment);
  std::shared_ptr<Allocation> memory;
  group_.bootstrap.all_or_none(
      "connecting NCCL", [&] { memory = context_.device.allocate(longest * size, DType::bf16); });
  DeviceStream& stream = context_.device.caller_stream();
  const auto run = [&](Collective collective, ConstView input, View output, SumOrder how) {
    TrackedCall call{{.collective = collective, .input = input, .output = output, .order = how},
                     {.subject = "its warm-up"}};
    call.kept_group = group_.owner.lock();
    call.sign(members_.self, members_.size(), call.site);
    call.record = &context_.recorder.add(group_.waits.scope(), call);
    launch({&call, 1}, stream);
  };
  for (const std::size_t count : {kRowAlignment, longest}) {
    const View whole = memory->view().slice(0, count * size);
    const View own = whole.slice(members_.self * count, count);
    if (shared_->prepared.empty()) {
      run(Collective::all_gather, own, whole, SumOrder::native);
      run(Collective::all_reduce, whole, whole, SumOrder::native);
      run(Collective::reduce_scatter, whole, own, SumOrder::native);
    }
    if (order != SumOrder::native) run(Collective::reduce_scatter, whole, own, order);
  }
  stream.synchronize();
  shared_->prepared.insert(shared_->prepared.end(), {Algorithm::nccl_sum, sum});
}

void GpuBackend::launch(std::span<const TrackedCall> calls, DeviceStream& stream) {
  try {
    const OnGpu current = context_.device.use();
    cudaStream_t native = CudaStream::of(stream).native();
    if (CudaGraph* capture = context_.device.capture()) keep_for_graph(calls, *capture);
    if (shared_->collectives != nullptr) {
      communicate(calls, native);
    } else {
      for (const TrackedCall& call : calls) run_alone(call, native);
    }
  } catch (...) {
    for (const TrackedCall& call : calls) context_.recorder.give_up(*call.record);
    // Part of the call may be enqueued, and the peers go on with all of it.
    context_.manager.fail_with(current_error());
  }
}

void GpuBackend::keep_for_graph(std::span<const TrackedCall> calls, Capture& capture) const {
  const std::lock_guard lock(context_.device.launch_order().mutex);
  for (const TrackedCall& call : calls) {
    for (const ConstView view : {call.input, ConstView(call.output)}) {
      capture.keep(shared_->buffers.symmetric_buffer_of(view));
      capture.keep(context_.device.buffer_of(view));
    }
  }
}

void GpuBackend::run_alone(const TrackedCall& call, cudaStream_t stream) {
  FlightRecorder::start(*call.record);
  if (call.collective == Collective::exclusive_scan) {
    kernels::cuda::fill(stream, call.output, kernels::identity_of(call.op, call.output.dtype()));
  } else if (!has_nothing_to_do(call)) {
    kernels::cuda::reduce(stream, {.first = call.own_input(),
                                   .output = call.own_output(),
                                   .divisor = call.divisor_on(1),
                                   .factor = call.factor,
                                   .accumulate = call.accumulate,
                                   .op = call.op});
  }
  context_.recorder.finish(*call.record, {});
}

// NCCL assumes that all ranks pass the same slices of registered buffers, so the ranks compare this
// hash. It covers the views that NCCL is given, except a rank's own slice in an in-place call.
std::uint64_t GpuBackend::registered_places(const TrackedCall& call) const {
  const auto hash = [&](ConstView input, ConstView output) {
    return mix(mix(0, shared_->buffers.slice_hash(input)), shared_->buffers.slice_hash(output));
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

// A call without data is compared and ordered like any other, since a peer's call may have some.
void GpuBackend::communicate(std::span<const TrackedCall> calls, cudaStream_t stream) {
  const Call& first = calls.front();
  // Enqueued before the stream waits for the previous collective, so that the two overlap.
  if (!has_nothing_to_do(first) && casts_into_its_slice(first)) {
    kernels::cuda::cast(stream, first.input,
                        first.output_slices(members_.size()).of(first.output, members_.self));
  }

  LaunchOrder& order = context_.device.launch_order();
  const std::lock_guard lock(order.mutex);
  become_communicator_user();
  // CUDA lets a captured stream wait only for captured events, so a graph has a chain of its own.
  CudaGraph* const capture = context_.device.capture();
  Marker* const in_graph = capture != nullptr ? &capture->state<Marker>(&previous_call()) : nullptr;
  (in_graph != nullptr ? *in_graph : *previous_call()).hold_back(stream);
  Comparisons::Ticket ticket = 0;
  for (const TrackedCall& call : calls)
    ticket = context_.manager.begin(compared_, call, registered_places(call), stream);
  const Link link{.manager = context_.manager,
                  .buffers = shared_->buffers,
                  .communicator = *shared_->collectives,
                  .pairs = *shared_->pairs,
                  .stream = stream};
  if (is_pairwise(first.collective)) {
    link.exchange([&](auto& exchange) {
      for (const Call& call : calls) {
        if (call.neighbors != nullptr) {
          for (const NeighborWork::Transfer& each : call.neighbors->transfers) {
            exchange.send(each.sent, each.member);
            exchange.receive(each.received, each.member);
          }
          continue;
        }
        exchange.send(call.input, call.to);
        exchange.receive(call.output, call.from);
      }
    });
  } else if (!has_nothing_to_do(first)) {
    run_collective({.call = first,
                    .members = members_,
                    .group = link,
                    .staging = shared_->staging->view().slice(0, shared_->staging_bytes),
                    .input_is_symmetric = first.collective != Collective::reduce_scatter_v &&
                                          shared_->buffers.slice_hash(first.input) != 0},
                   ticket);
  }
  const std::shared_ptr<const Marker> end = context_.manager.track();
  if (in_graph != nullptr) {
    in_graph->record(stream);
  } else {
    order.last = shared_->last_call = end;
  }
}

// Calls on the same ranks stay in order even under NCCL's implicit order, because they share the
// staging memory.
std::shared_ptr<const Marker>& GpuBackend::previous_call() const {
  return context_.implicit_order ? shared_->last_call : context_.device.launch_order().last;
}

bool GpuBackend::begin_replay(const TrackedCall& call, cudaStream_t stream) {
  if (shared_->collectives == nullptr) {
    FlightRecorder::start(*call.record);
    context_.recorder.finish(*call.record, {});
    return false;
  }
  become_communicator_user();
  previous_call()->hold_back(stream);
  context_.manager.begin(compared_, call, /*slices=*/0, stream);
  return true;
}

void GpuBackend::become_communicator_user() {
  for (NcclCommunicator* each :
       {shared_->collectives, shared_->pairs, shared_->node, shared_->rail}) {
    if (each != nullptr) context_.manager.set_user(*each, group_.waits.scope());
  }
}

// NOLINTNEXTLINE(misc-no-recursion): the parts of a composed call are not composed.
void GpuBackend::run_collective(const GpuCall& work, Comparisons::Ticket ticket) {
  const Call& call = work.call;
  // A watchdog ends a barrier through the abort flag. Unlike the GPU's clock, its deadline does not
  // count the time in which the job is suspended.
  const auto route_with = [&](NcclCommunicator* rail) -> SumRoute {
    return {.slice_leaders = shared_->slice_leaders,
            .streams = *shared_->sum_streams,
            .peers = shared_->peers.get(),
            .node = members_.nodes.size() > 1 ? shared_->node : shared_->pairs,
            .rail = rail,
            .communicators_may_overlap = context_.implicit_order,
            .ticket = ticket,
            .barrier_timeout =
                context_.manager.has_watchdog() ? kNoTimeout : group_.waits.scope().timeout.load()};
  };
  switch (algorithm_for(call)) {
    case Algorithm::nccl_sum: reduce_natively(work, native_dtype(call)); break;
    case Algorithm::nccl_sum_widened:
      reduce_natively(work, accumulator_of(call.input.dtype(), call.output.dtype()));
      break;
    case Algorithm::ordered_sum: reduce_in_order(work, route_with(/*rail=*/nullptr)); break;
    case Algorithm::ordered_in_node: reduce_in_order(work, route_with(shared_->rail)); break;
    case Algorithm::composed:
      compose(work, [&](const GpuCall& part) { run_collective(part, ticket); });
      break;
    default: move_data(work);
  }
}

std::shared_ptr<Allocation> GpuBackend::allocate(const AllocationRequest& request) {
  return allocate(request, /*is_summed=*/true);
}

std::shared_ptr<Allocation> GpuBackend::allocate(const AllocationRequest& request, bool is_summed) {
  context_.device.refuse_capture("an allocation");
  {
    const std::lock_guard lock(context_.device.launch_order().mutex);
    become_communicator_user();
  }
  return shared_->allocate(context_, group_.bootstrap, request, is_summed);
}

std::shared_ptr<Allocation> GpuBackend::allocate_node_copy(std::size_t count, DType dtype) {
  return allocate({.count = count, .dtype = dtype, .symmetric = true}, /*is_summed=*/false);
}

}  // namespace meshard::detail
