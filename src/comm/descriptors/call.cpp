#include "comm/descriptors/call.hpp"

#include <bit>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

std::uint32_t hash_of_starts(const std::size_t* starts, int size) {
  std::uint64_t hash = 0;
  for (int member = 1; member <= size; ++member) hash = mix(hash, starts[member]);
  return static_cast<std::uint32_t>(hash >> 32);
}

}  // namespace

std::uint64_t hash_of_transfer(int sender, int receiver, std::size_t count, DType dtype) {
  return mix(mix(mix(mix(mix(0, sender), receiver), count), static_cast<int>(dtype)), 0);
}

void Call::sign(int self, int size, const CallSite& site) {
  const std::string_view subject = site.subject;
  const Caller caller = site.caller;
  signature = {.count = input.count(),
               .subject = subject.empty() ? 0 : static_cast<std::uint32_t>(fingerprint(subject)),
               .root = root,
               .collective = collective,
               .reduction = static_cast<std::uint8_t>(
                   static_cast<int>(op) | (accumulate ? Signature::kAccumulates : 0) |
                   (has_factor ? Signature::kHasFactor : 0) |
                   (custom != nullptr ? Signature::kIsCustom : 0) |
                   (swaps_in_place ? Signature::kSwapsInPlace : 0)),
               .input_dtype = input.dtype(),
               .output_dtype = output.dtype(),
               .line = static_cast<std::uint16_t>(caller.line() <= UINT16_MAX ? caller.line() : 0)};
  if (divisor != 0) {
    signature.subject ^=
        static_cast<std::uint32_t>(mix(0, std::bit_cast<std::uint64_t>(divisor)) >> 32);
  }
  if (custom != nullptr) signature.subject ^= static_cast<std::uint32_t>(custom->record_bytes);
  if (is_pairwise(collective)) signature.root = to != kNobody ? to_tag : from_tag;
  // The signature must be equal on all ranks, so it leaves out what only some of them know.
  switch (collective) {
    case Collective::broadcast:
    case Collective::scatter:
    case Collective::recv:
      signature.count = output.count();
      signature.input_dtype = output.dtype();
      break;
    case Collective::gather:
    case Collective::send:
    case Collective::exchange: signature.output_dtype = input.dtype(); break;
    case Collective::reduce:
      signature.output_dtype = accumulator_of(input.dtype(), output.dtype());
      break;
    case Collective::all_gather_v:
      signature.count = output_starts[size];
      signature.subject ^= hash_of_starts(output_starts, size);
      break;
    case Collective::reduce_scatter_v:
      signature.subject ^= hash_of_starts(input_starts, size);
      break;
    case Collective::all_to_all_v:
    case Collective::gather_v:
    case Collective::scatter_v:
      if (collective == Collective::gather_v) signature.output_dtype = input.dtype();
      if (collective == Collective::scatter_v) signature.input_dtype = output.dtype();
      signature.count = 0;
      if (size == 2 && input.device() == Device::host) {
        const std::size_t sent = input_starts[2 - self] - input_starts[1 - self];
        const std::size_t received = output_starts[2 - self] - output_starts[1 - self];
        signature.count =
            self == 0 ? PairCounts::pack(sent, received) : PairCounts::pack(received, sent);
      }
      break;
    case Collective::neighbor_exchange:
      signature.count = 0;
      if (neighbors->is_reverse) signature.reduction = Signature::kAccumulates;
      break;
    default: break;
  }
}

std::uint64_t Call::hash(std::uint64_t before) const {
  return mix(signature.hash(before), static_cast<std::uint64_t>(order));
}

std::uint64_t Call::balance(int self, int size) const {
  std::uint64_t sum = 0;
  if (to != kNobody) sum += hash_of_transfer(self, to, input.count(), input.dtype());
  if (from != kNobody && !is_open_ended())
    sum -= hash_of_transfer(from, self, output.count(), output.dtype());
  // On the host, a call with pair counts compares them itself.
  if (!has_pair_counts(collective) || input.device() == Device::host) return sum;
  return sum + balance_of_slices(self, size);
}

std::uint64_t Call::balance_of_slices(int self, int size) const {
  const Slices sent = input_slices(size);
  const Slices received = output_slices(size);
  std::uint64_t sum = 0;
  for (int peer = 0; peer < size; ++peer) {
    if (sent.count(peer) > 0) sum += hash_of_transfer(self, peer, sent.count(peer), {});
    if (received.count(peer) > 0) sum -= hash_of_transfer(peer, self, received.count(peer), {});
  }
  return sum;
}

}  // namespace meshard::detail
