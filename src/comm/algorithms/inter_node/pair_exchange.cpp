#include "comm/algorithms/inter_node/pair_exchange.hpp"

#include <cstring>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/descriptors/mismatch.hpp"

namespace meshard::detail {
namespace {

/// Follows the signature in an all_to_all_v.
struct PairCounts {
  std::uint64_t sent;
  std::uint64_t expected;
};

template <class Value>
Value value_at(const std::byte* place) {
  Value value;  // NOLINT(cppcoreguidelines-pro-type-member-init)
  std::memcpy(&value, place, sizeof(value));
  return value;
}

}  // namespace

PairExchange::PairExchange(const Members& members, const GroupChannel& channel,
                           std::size_t most_data_bytes, int spins)
    : members_(members),
      channel_(channel),
      peer_(1 - members.self),
      spins_(spins),
      capacity_(round_up(sizeof(Signature) + sizeof(PairCounts) + most_data_bytes, kCacheLine)),
      memory_(make_shared_bytes(2 * capacity_)),
      incoming_(memory_.get() + capacity_) {}

// The peer's last message may still be on its way. If its receive were cancelled, it could reach a
// later group with the same tags.
PairExchange::~PairExchange() {
  channel_.endpoint().abandon(received_, /*receives=*/false, memory_);
}

void PairExchange::give_up() noexcept {
  channel_.endpoint().abandon(sent_, /*receives=*/false, memory_);
  channel_.endpoint().abandon(received_, /*receives=*/true, memory_);
}

void PairExchange::post(const EagerCall& eager) {
  std::byte* const data = write_header(eager.call);
  send(eager.sends ? eager.write(data) : 0);
}

void PairExchange::read(const EagerCall& eager) {
  eager.read([&](int /*peer*/) { return incoming_ + header_bytes_; }, terms_);
}

Coroutine PairExchange::agree(const Call& call, Agreement& agreement) {
  co_await room();
  std::memcpy(write_header(call), &agreement, sizeof(agreement));
  send(sizeof(agreement));
  co_await await(/*needs_receive=*/true);
  agreement.merge(value_at<Agreement>(incoming_ + header_bytes_));
}

std::byte* PairExchange::write_header(const Call& call) {
  signature_ = call.signature;
  number_ = call.number;
  header_bytes_ = sizeof(Signature);
  std::memcpy(memory_.get(), &signature_, sizeof(Signature));
  if (call.collective == Collective::all_to_all_v) {
    const PairCounts counts{call.input_slices(2).count(peer_), call.output_slices(2).count(peer_)};
    std::memcpy(memory_.get() + header_bytes_, &counts, sizeof(counts));
    header_bytes_ += sizeof(counts);
  }
  return memory_.get() + header_bytes_;
}

void PairExchange::send(std::size_t data_bytes) {
  channel_.send(Traffic::leader, memory_.get(), header_bytes_ + data_bytes, peer_, sent_);
  // Up to the capacity, so that another count causes a mismatch error and not MPI_ERR_TRUNCATE.
  channel_.receive(Traffic::leader, incoming_, capacity_, peer_, received_);
}

void PairExchange::catch_up() { has_received(); }

bool PairExchange::is_met() {
  for (;; --spins_left_) {
    const bool is_sent = sent_ == MPI_REQUEST_NULL || test(sent_);
    if ((is_sent && !needs_receive_) || (has_received() && is_sent)) return true;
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
  const std::array<const std::byte*, 2> own_first = {memory_.get(), incoming_};
  const auto message_of = [&](int member) { return own_first[member == members_.self ? 0 : 1]; };
  if (!value_at<Signature>(incoming_).matches(signature_)) {
    report_mismatch(number_, members_.ranks[0], value_at<Signature>(message_of(0)),
                    members_.ranks[1], value_at<Signature>(message_of(1)));
  }
  for (int sender = 0; header_bytes_ > sizeof(Signature) && sender < 2; ++sender) {
    const auto sent = value_at<PairCounts>(message_of(sender) + sizeof(Signature)).sent;
    const auto expected = value_at<PairCounts>(message_of(1 - sender) + sizeof(Signature)).expected;
    if (sent != expected)
      throw unequal_counts(members_.ranks[sender], sent, members_.ranks[1 - sender], expected);
  }
}

}  // namespace meshard::detail
