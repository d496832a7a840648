#include "comm/diagnostics/launch_check.hpp"
#include "comm/descriptors/mismatch.hpp"

#include <algorithm>
#include <cstring>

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

void compare_with_peers(const Call& call, const Members& members, Bootstrap& setup) {
  const Signature sent = call.half(Collective::send);
  const Signature expected = call.half(Collective::recv);
  const auto [of_receiver, of_sender] =
      setup.exchange(kCheckingALaunch, {call.to, bytes_of(sent)}, {call.from, bytes_of(expected)});
  const auto compare = [&](int from, const Signature& first, int to, const Signature& second) {
    if (first.count == second.count && first.input_dtype == second.input_dtype) return;
    report_mismatch(0, members.ranks[from], first, members.ranks[to], second);
  };
  if (call.to != kNobody) compare(members.self, sent, call.to, signature_in(of_receiver));
  if (call.from != kNobody) compare(call.from, signature_in(of_sender), members.self, expected);
}

void compare_counts(const Call& call, const Members& members, Bootstrap& setup) {
  const int size = members.size();
  std::vector<std::uint64_t> counts(size);
  for (int peer = 0; peer < size; ++peer) counts[peer] = call.input_slices(size).count(peer);
  counts = setup.all_to_all(kCheckingALaunch, counts);
  setup.all_or_none(kCheckingALaunch, [&] {
    for (int peer = 0; peer < size; ++peer) {
      const std::size_t expected = call.output_slices(size).count(peer);
      if (counts[peer] == expected) continue;
      throw unequal_counts(members.ranks[peer], counts[peer], members.ranks[members.self],
                           expected);
    }
  });
}

}  // namespace

void compare_before_launch(const Call& call, const Members& members, Bootstrap& setup) {
  if (is_pairwise(call.collective)) {
    compare_with_peers(call, members, setup);
    return;
  }
  const std::vector<std::uint64_t> prints = setup.gather(kCheckingALaunch, call.hash(0));
  const auto differs = std::ranges::find_if(prints, [&](auto print) { return print != prints[0]; });
  if (differs != prints.end()) {
    const auto other = static_cast<int>(differs - prints.begin());
    const std::string first = setup.broadcast(kCheckingALaunch, bytes_of(call.signature), 0);
    const std::string second = setup.broadcast(kCheckingALaunch, bytes_of(call.signature), other);
    report_mismatch(call.number, members.ranks[0], signature_in(first), members.ranks[other],
                    signature_in(second));
  }
  if (call.collective == Collective::all_to_all_v) compare_counts(call, members, setup);
}

}  // namespace meshard::detail
