#include "comm/diagnostics/launch_check.hpp"

#include <algorithm>
#include <cstring>

#include "comm/descriptors/mismatch.hpp"
#include "comm/diagnostics/status_report.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

std::string_view bytes_of(const Signature& signature) {
  return {reinterpret_cast<const char*>(&signature), sizeof(signature)};
}

Signature signature_in(const std::string& bytes) {
  Signature signature;
  std::memcpy(&signature, bytes.data(), sizeof(signature));
  return signature;
}

void compare_with_peers(std::span<const TrackedCall> calls, const Members& members,
                        Bootstrap& setup) {
  std::vector<Bootstrap::Half> own;
  for (const Call& call : calls) {
    if (call.to != kNobody)
      own.push_back({call.to, true, std::string(bytes_of(call.half(Collective::send)))});
    if (call.neighbors != nullptr) {
      for (const NeighborWork::Transfer& each : call.neighbors->transfers) {
        for (const bool sends : {true, false})
          own.push_back({each.member, sends, std::string(bytes_of(call.signature))});
      }
    }
    if (call.from != kNobody)
      own.push_back({call.from, false, std::string(bytes_of(call.half(Collective::recv)))});
  }
  std::vector<Bootstrap::Half> theirs = own;
  setup.exchange(kCheckingALaunch, theirs);
  for (std::size_t index = 0; index < own.size(); ++index) {
    CallMismatch::Side sender{members.ranks[members.self], signature_in(own[index].bytes)};
    CallMismatch::Side receiver{members.ranks[own[index].member],
                                signature_in(theirs[index].bytes)};
    if (!own[index].sends) std::swap(sender, receiver);
    if (sender.signature.count != receiver.signature.count ||
        sender.signature.reduction != receiver.signature.reduction ||
        sender.signature.input_dtype != receiver.signature.input_dtype) {
      throw CallMismatch(0, sender, receiver);
    }
  }
}

void compare_counts(const Call& call, const Members& members, Bootstrap& setup) {
  const int size = members.size();
  Bootstrap::Texts counts;
  for (int peer = 0; peer < size; ++peer) {
    if (const std::uint64_t count = call.input_slices(size).count(peer); count > 0)
      counts[peer] = ByteWriter().put(count).bytes;
  }
  counts = setup.all_to_all(kCheckingALaunch, counts);
  setup.all_or_none(kCheckingALaunch, [&] {
    for (int peer = 0; peer < size; ++peer) {
      const std::size_t expected = call.output_slices(size).count(peer);
      const std::size_t sent = counts.contains(peer) ? ByteReader(counts[peer]).number() : 0;
      if (sent == expected) continue;
      throw unequal_counts(members.ranks[peer], sent, members.ranks[members.self], expected);
    }
  });
}

}  // namespace

void compare_before_launch(std::span<const TrackedCall> calls, const Members& members,
                           Bootstrap& setup) {
  const Call& call = calls.front();
  if (is_pairwise(call.collective)) {
    compare_with_peers(calls, members, setup);
    return;
  }
  const std::vector<std::uint64_t> bounds =
      setup.all_reduce_min(kCheckingALaunch, {call.hash(0), ~call.hash(0)});
  if (bounds[0] != ~bounds[1]) {
    const std::vector<std::uint64_t> hashes = setup.all_gather(kCheckingALaunch, call.hash(0));
    const auto differs = std::ranges::find_if(hashes, [&](auto hash) { return hash != hashes[0]; });
    const auto other = static_cast<int>(differs - hashes.begin());
    const std::string first = setup.broadcast(kCheckingALaunch, bytes_of(call.signature), 0);
    const std::string second = setup.broadcast(kCheckingALaunch, bytes_of(call.signature), other);
    report_mismatch(call.number, members.ranks[0], signature_in(first), members.ranks[other],
                    signature_in(second));
  }
  if (has_pair_counts(call.collective)) compare_counts(call, members, setup);
}

}  // namespace meshard::detail
