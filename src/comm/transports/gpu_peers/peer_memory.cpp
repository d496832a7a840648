#include "comm/transports/gpu_peers/peer_memory.hpp"

#include "comm/transports/gpu_peers/address_range.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kMappingPeers = "mapping the peers' GPU memory";

/// Collective. Tells the node's other members this rank's address, and returns theirs by member.
std::map<int, DescriptorInbox::Address> swap_addresses(Bootstrap& setup, const Members& members,
                                                       DescriptorInbox::Address own) {
  Bootstrap::Texts outgoing;
  for (const int member : members.local_members()) {
    if (member != members.self) outgoing[member] = ByteWriter().put(own.name).put(own.secret).bytes;
  }
  std::map<int, DescriptorInbox::Address> addresses;
  for (const auto& [member, text] : setup.all_to_all(kMappingPeers, outgoing)) {
    ByteReader in(text);
    in.get(addresses[member].name);
    in.get(addresses[member].secret);
  }
  return addresses;
}

}  // namespace

PeerMemory::Outcome PeerMemory::map(Bootstrap& setup, View buffer) {
  const OnGpu current = device_.use();
  std::string problem;
  const auto attempt = [&](const auto& step) {
    try {
      if (problem.empty()) step();
    } catch (const std::exception& error) {
      problem = fmt::format("rank {}: {}", members_.ranks[members_.self], error.what());
    }
  };
  const std::vector<int>& local = members_.local_members();
  std::optional<DescriptorInbox> inbox;
  ExportedMemory own;
  std::shared_ptr<AddressRange> range;
  Outcome outcome;
  attempt([&] {
    inbox.emplace();
    own = export_memory(buffer.data());
    range = std::make_shared<AddressRange>(local.size(), own.bytes);
    outcome.mapping = device_.keep_until_idle(range);
  });
  const std::map addresses =
      swap_addresses(setup, members_, inbox ? inbox->address() : DescriptorInbox::Address());

  // An inbox holds few messages, so each round brings it one. The vote tells the receiver that its
  // message is there.
  const std::size_t rounds =
      setup.all(kMappingPeers, problem.empty()) ? members_.most_on_a_node() : 0;
  for (std::size_t distance = 1; distance < rounds; ++distance) {
    const bool takes_part = distance < local.size();
    const int peer = local[(members_.local_index + distance) % local.size()];
    attempt([&] {
      if (takes_part)
        DescriptorInbox::send(addresses.at(peer), own.descriptor, members_.local_index);
    });
    if (!setup.all(kMappingPeers, problem.empty())) break;
    attempt([&] {
      if (!takes_part || !inbox) return;
      const DescriptorInbox::Message message = inbox->receive();
      range->map(message.number, message.descriptor, device_.gpu());
    });
  }
  outcome.problem = setup.first_text(kMappingPeers, problem);
  if (!outcome.problem.empty()) return {nullptr, outcome.problem};

  const std::lock_guard lock(device_.launch_order().mutex);
  std::erase_if(mapped_, [](const Mapped& each) { return each.mapping.expired(); });
  mapped_.push_back({buffer, {range->start(), range->pitch()}, outcome.mapping});
  return outcome;
}

PeerViews PeerMemory::at(ConstView view) const {
  if (const std::optional<PeerViews> found = find(view)) return *found;
  fail(ErrorCode::cuda, "a sum's terms do not lie in memory that the peers have mapped");
}

std::optional<PeerViews> PeerMemory::find(ConstView view) const {
  for (const Mapped& each : mapped_) {
    if (!overlap(each.own, view) || each.mapping.expired()) continue;
    const std::ptrdiff_t offset =
        static_cast<const std::byte*>(view.data()) - static_cast<const std::byte*>(each.own.data());
    return PeerViews{each.peers.first + offset, each.peers.pitch};
  }
  return std::nullopt;
}

}  // namespace meshard::detail
