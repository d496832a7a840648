#pragma once

#include <mpi.h>

#include <array>
#include <vector>

#include "comm/algorithms/eager_call.hpp"
#include "comm/algorithms/inter_node/agreement.hpp"
#include "comm/algorithms/inter_node/message_batch.hpp"
#include "comm/algorithms/inter_node/network_plan.hpp"
#include "comm/bootstrap/group_channel.hpp"
#include "core/shared_bytes.hpp"

namespace meshard::detail {

/// The first step of every collective of two ranks that share no memory. Each sends the other its
/// signature, and behind that the data of a short call, or a long call's Agreement. A
/// rank that needs no data does not wait, and compares the peer's signature before its next call.
///
/// Using it needs the HostBackend's lock.
class PairExchange final : public WaitCondition {
 public:
  /// A wait polls MPI up to `spins` times before it suspends its coroutine.
  PairExchange(const Members& members, const GroupChannel& channel, const NetworkPlan& plan,
               int spins);
  PairExchange(const PairExchange&) = delete;
  PairExchange& operator=(const PairExchange&) = delete;
  ~PairExchange();

  // The steps of run_eagerly.
  [[nodiscard]] Awaiter room() { return await(/*needs_receive=*/true); }
  void post(const EagerCall& eager);
  /// Only the first message has a signature. So a rank that sends more compares before it returns,
  /// or a mismatched call could leave them for a later group with the same tags.
  [[nodiscard]] Awaiter arrival(const EagerCall& eager) {
    return await(eager.reads || eager.bytes > fragment_bytes_);
  }
  void read(const EagerCall& eager);

  /// Merges the peer's Agreement into this one.
  Coroutine agree(const Call& call, Agreement& agreement);

  /// Compares the peer's last signature, if it has arrived.
  void catch_up();
  /// A hash of this rank's last signature. The peer's is the same if their last calls match.
  [[nodiscard]] std::uint64_t last_call() const { return signature_.hash(0); }

  /// For a call that was given up: no message will be waited for.
  void give_up() noexcept;

  bool is_met() override;
  std::vector<int> missing_ranks() override { return {members_.ranks[peer_]}; }

 private:
  Awaiter await(bool needs_receive) {
    needs_receive_ = needs_receive;
    spins_left_ = spins_;
    return Awaiter(*this);
  }

  /// Returns where the data goes.
  std::byte* write_header(const Call& call);
  void send(std::size_t data_bytes);
  bool has_received();
  void compare() const;

  const Members& members_;
  const GroupChannel& channel_;
  int peer_;
  int spins_;
  int spins_left_ = 0;
  bool needs_receive_ = false;
  std::size_t capacity_;
  /// Longer data is cut into messages of this size, so that none needs a handshake.
  std::size_t fragment_bytes_;
  SharedBytes memory_;  ///< The outgoing message, and then the incoming one.
  std::byte* incoming_;
  MPI_Request sent_ = MPI_REQUEST_NULL;
  MPI_Request received_ = MPI_REQUEST_NULL;
  // The fragments after the first.
  MessageBatch rest_sent_;
  MessageBatch rest_received_;
  // Of the last call.
  Signature signature_;
  std::uint64_t number_ = 0;
  std::array<const void*, 2> terms_{};
};

}  // namespace meshard::detail
