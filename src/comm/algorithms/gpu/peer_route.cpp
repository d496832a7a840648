#include "comm/algorithms/gpu/peer_route.hpp"

#include <array>

#include "device/cuda/cuda_stream.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kCheckingPeers = "checking the peers' GPU memory";

constexpr Seconds kLongestCheck{10.0};

// The second round overwrites the terms of the first, which shows a cache that keeps old values.
constexpr int kCheckRounds = 2;
constexpr std::size_t kCheckCount = 256;

/// The route's own memory. The flags follow it.
struct CheckArea {
  std::array<BFloat16, kCheckCount> terms;
  std::array<float, kCheckCount> sums;
};

/// In pinned memory.
struct CheckResults {
  kernels::cuda::BarrierStatus status;
  std::array<std::array<float, kCheckCount>, kCheckRounds> sums;
};

/// A whole number that bf16 holds exactly.
float known_term(int round, int member, std::size_t index) {
  return static_cast<float>(mix(mix(mix(0, round), member), index) >> 56);
}

View part_of(View own, std::size_t offset, std::size_t count, DType dtype) {
  return {own.slice(offset, count * size_of(dtype)).data(), count, dtype, Device::cuda};
}

std::string judge(const CheckResults& results, const Members& members) {
  const int rank = members.ranks[members.self];
  if (results.status.missing != 0) {
    return fmt::format("rank {} did not see rank {} enter a barrier", rank,
                       results.status.missing - 1);
  }
  for (int round = 0; round < kCheckRounds; ++round) {
    for (std::size_t index = 0; index < kCheckCount; ++index) {
      float sum = 0;
      for (const int member : members.local_members()) sum += known_term(round, member, index);
      if (results.sums.at(round).at(index) != sum)
        return fmt::format("rank {} got a wrong sum of known values", rank);
    }
  }
  return "";
}

}  // namespace

std::size_t PeerRoute::own_bytes(const Members& members) {
  return sizeof(CheckArea) + (2 * members.most_on_a_node() * sizeof(std::uint64_t));
}

kernels::cuda::Barrier PeerRoute::barrier_for(Seconds timeout) const {
  const View flags = own_.slice(sizeof(CheckArea), sizeof(std::uint64_t));
  const PeerViews peers = memory.at(flags);
  return {.own = static_cast<std::uint64_t*>(flags.data()),
          .mapped = reinterpret_cast<std::uint64_t*>(peers.first),
          .pitch = peers.pitch / sizeof(std::uint64_t),
          .gpus = static_cast<int>(members_.local_members().size()),
          .self = members_.local_index,
          .status = &status_,
          .most_nanoseconds = static_cast<std::int64_t>(std::min(timeout.count() * 1e9, 0x1p62))};
}

void PeerRoute::barrier(cudaStream_t stream, std::uint64_t call, Seconds timeout) const {
  kernels::cuda::Barrier barrier = barrier_for(timeout);
  barrier.call = call;
  kernels::cuda::barrier(stream, barrier);
}

void PeerRoute::read_from_peers(kernels::cuda::Reduction& sum, ConstView own,
                                PeerViews peers) const {
  sum.first = {peers.first, own.count(), own.dtype(), Device::cuda};
  sum.terms = static_cast<int>(members_.local_members().size());
  sum.pitch = peers.pitch / size_of(own.dtype());
  sum.elsewhere = members_.local_index;
  sum.other_place = own.data();
  sum.reads_peers = true;
}

std::string PeerRoute::check(Bootstrap& setup) const {
  std::shared_ptr<Allocation> pinned;
  setup.all_or_none(kCheckingPeers,
                    [&] { pinned = device_.allocate_pinned(sizeof(CheckResults), DType::u8); });
  auto& results = *static_cast<CheckResults*>(pinned->view().data());
  const OnGpu current = device_.use();
  cudaStream_t stream = CudaStream::of(device_.caller_stream()).native();

  // With a status of its own, a barrier that times out does not fail the context.
  kernels::cuda::Barrier barrier = barrier_for(std::min(kLongestCheck, device_.timeout() / 2));
  barrier.status = &results.status;
  std::vector<std::uint64_t> ranks;
  for (const int member : members_.local_members()) ranks.push_back(members_.ranks[member]);
  kernels::cuda::upload(stream, ranks,
                        {barrier.own + barrier.gpus, ranks.size(), DType::u64, Device::cuda});

  const View terms = part_of(own_, offsetof(CheckArea, terms), kCheckCount, DType::bf16);
  kernels::cuda::Reduction sum;
  sum.output = part_of(own_, offsetof(CheckArea, sums), kCheckCount, DType::f32);
  read_from_peers(sum, terms, memory.at(terms));
  for (int round = 0; round < kCheckRounds; ++round) {
    CheckArea known{};
    for (std::size_t index = 0; index < kCheckCount; ++index)
      known.sums.at(index) = known_term(round, members_.self, index);
    kernels::host::cast(known.sums, known.terms);
    kernels::cuda::upload(stream, known.terms, terms);
    kernels::cuda::barrier(stream, barrier);
    kernels::cuda::reduce(stream, sum);
    kernels::cuda::barrier(stream, barrier);
    check_cuda(cudaMemcpyAsync(results.sums.at(round).data(), sum.output.data(), sum.output.bytes(),
                               cudaMemcpyDefault, stream),
               "cudaMemcpyAsync");
  }
  device_.caller_stream().synchronize();
  return setup.first_text(kCheckingPeers, judge(results, members_));
}

}  // namespace meshard::detail
