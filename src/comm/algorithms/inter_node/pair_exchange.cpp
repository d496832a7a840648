#include "comm/algorithms/inter_node/pair_exchange.hpp"

#include <cstring>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

template <class Value>
Value value_at(const std::byte* place) {
  Value value;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::memcpy(&value, place, sizeof(value));
  return value;
}

/// Applied twice, it changes nothing. A message that an earlier group left on the same tags then
/// matches no call.
Signature with_cycle(Signature signature, const GroupChannel& channel) {
  signature.subject ^= channel.cycle();
  return signature;
}

}  // namespace

PairExchange::PairExchange(const Members& members, const GroupChannel& channel,
                           const NetworkPlan& plan, int spins)
    : members_(members),
      channel_(channel),
      peer_(1 - members.self),
      spins_(spins),
      capacity_(round_up(sizeof(Signature) + pitch_of(plan.first_step_bytes), kCacheLine)),
      fragment_bytes_(std::clamp(plan.messages.longest_eager, sizeof(Agreement),
                                 capacity_ - sizeof(Signature))),
      memory_(make_shared_bytes(2 * capacity_)),
      incoming_(memory_.get() + capacity_),
      rest_sent_(channel, capacity_ / fragment_bytes_),
      rest_received_(channel, capacity_ / fragment_bytes_) {}

// The peer's last message may still be on its way. If its receive were cancelled, it could reach a
// later group with the same tags.
PairExchange::~PairExchange() { channel_.endpoint().abandon_expected(received_, memory_); }

void PairExchange::give_up() noexcept {
  channel_.endpoint().abandon(sent_, /*receives=*/false, memory_);
  channel_.endpoint().abandon(received_, /*receives=*/true, memory_);
  const BufferKeeper keeper = [&](ConstView /*fragment*/) { return memory_; };
  rest_sent_.abandon(keeper);
  rest_received_.abandon(keeper);
}

// The number of messages follows from the room for the data, which both ranks know.
void PairExchange::post(const EagerCall& eager) {
  std::byte* const data = write_header(eager.call);
  const std::size_t used = eager.sends ? eager.write(data) : 0;
  send(std::min(used, fragment_bytes_));
  const bool peer_reads = eager.call.needs_peers(peer_);
  for (std::size_t done = fragment_bytes_; peer_reads && done < eager.bytes;
       done += fragment_bytes_) {
    // The peer waits for every fragment, and a batch would skip an empty one.
    const std::size_t bytes =
        std::clamp<std::size_t>(used - std::min(used, done), 1, fragment_bytes_);
    rest_sent_.send({data + done, bytes, DType::u8}, peer_, Traffic::to_owner);
  }
  for (std::size_t done = fragment_bytes_; eager.reads && done < eager.bytes;
       done += fragment_bytes_) {
    const std::size_t bytes = std::min(capacity_ - sizeof(Signature) - done, fragment_bytes_);
    rest_received_.receive({incoming_ + sizeof(Signature) + done, bytes, DType::u8}, peer_,
                           Traffic::to_owner);
  }
}

void PairExchange::read(const EagerCall& eager) {
  eager.read([&](int /*peer*/) { return incoming_ + sizeof(Signature); }, terms_);
}

Coroutine PairExchange::agree(const Call& call, Agreement& agreement) {
  co_await room();
  std::memcpy(write_header(call), &agreement, sizeof(agreement));
  send(sizeof(agreement));
  co_await await(/*needs_receive=*/true);
  agreement.merge(value_at<Agreement>(incoming_ + sizeof(Signature)));
}

std::byte* PairExchange::write_header(const Call& call) {
  signature_ = call.signature;
  number_ = call.number;
  const Signature sent = with_cycle(signature_, channel_);
  std::memcpy(memory_.get(), &sent, sizeof(Signature));
  return memory_.get() + sizeof(Signature);
}

void PairExchange::send(std::size_t data_bytes) {
  channel_.send(Traffic::leader, memory_.get(), sizeof(Signature) + data_bytes, peer_, sent_);
  // A whole fragment, so that another count causes a mismatch error and not MPI_ERR_TRUNCATE.
  channel_.receive(Traffic::leader, incoming_, sizeof(Signature) + fragment_bytes_, peer_,
                   received_);
}

void PairExchange::catch_up() { has_received(); }

bool PairExchange::is_met() {
  for (;; --spins_left_) {
    const bool is_sent = (sent_ == MPI_REQUEST_NULL || test(sent_)) && rest_sent_.is_met();
    if (is_sent && !needs_receive_) return true;
    if (has_received() && rest_received_.is_met() && is_sent) return true;
    if (spins_left_ == 0) return false;
  }
}

bool PairExchange::has_received() {
  if (received_ == MPI_REQUEST_NULL) return true;
  if (!test(received_)) return false;
  compare();
  return true;
}

void PairExchange::compare() const {
  const auto theirs = with_cycle(value_at<Signature>(incoming_), channel_);
  if (theirs.matches(signature_)) return;
  const bool is_first = members_.self == 0;
  report_mismatch(number_, members_.ranks[0], is_first ? signature_ : theirs, members_.ranks[1],
                  is_first ? theirs : signature_);
}

}  // namespace meshard::detail
