#pragma once

#include <vector>

#include "comm/algorithms/eager_call.hpp"
#include "comm/algorithms/intra_node/rounds.hpp"

namespace meshard::detail {

/// A short call of a group on one node. It takes one round, in which a member waits only for the
/// peers that it reads. Using it needs the HostBackend's lock.
class NodeEager {
 public:
  explicit NodeEager(Rounds& rounds) : rounds_(rounds), terms_(rounds.size()) {}

  [[nodiscard]] Awaiter room() { return rounds_.room(); }

  void post(const EagerCall& eager) {
    rounds_.begin(eager.call.signature, eager.call.number);
    if (!eager.sends) {
      rounds_.post_nothing();
      return;
    }
    eager.write(rounds_.channel().outbox(eager.bytes, senders_of(eager)));
    rounds_.post(MessageHeader::kStaged, eager.bytes, eager.dtype);
  }

  [[nodiscard]] Awaiter arrival(const EagerCall& eager) {
    if (!eager.reads) return rounds_.sent();
    return eager.call.source() != kNobody ? rounds_.from(eager.call.root, eager.bytes)
                                          : rounds_.all(eager.bytes);
  }

  void read(const EagerCall& eager) {
    const NodeChannel& channel = rounds_.channel();
    eager.read([&](int peer) { return channel.inbox(peer, eager.bytes, senders_of(eager)); },
               terms_);
  }

 private:
  static NodeChannel::Senders senders_of(const EagerCall& eager) {
    return eager.call.source() != kNobody ? NodeChannel::Senders::any
                                          : NodeChannel::Senders::all_alike;
  }

  Rounds& rounds_;
  std::vector<const void*> terms_;
};

}  // namespace meshard::detail
