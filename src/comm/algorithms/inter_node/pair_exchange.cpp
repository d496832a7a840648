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
                           const NetworkPlan& plan, int spins)
    : members_(members),
      channel_(channel),
      peer_(1 - members.self),
      spins_(spins),
      capacity_(
          round_up(sizeof(Signature) + sizeof(PairCounts) + plan.first_step_bytes, kCacheLine)),
      first_data_bytes_(plan.messages.longest_eager),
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
  channel_.endpoint().abandon(rest_sent_, /*receives=*/false, memory_);
  channel_.endpoint().abandon(rest_received_, /*receives=*/true, memory_);
}

void PairExchange::post(const EagerCall& eager) {
  std::byte* const data = write_header(eager.call);
  const Call& call = eager.call;
  // Both ranks know this size, which those of an all_to_all_v's slices are not.
  const bool is_split =
      eager.bytes > first_data_bytes_ && call.collective != Collective::all_to_all_v;
  const bool peer_reads = call.source() != peer_ && call.sink() != members_.self;
  send(eager.sends ? eager.write(data) : 0, is_split && peer_reads, is_split && eager.reads);
}

void PairExchange::read(const EagerCall& eager) {
  eager.read([&](int /*peer*/) { return incoming_ + header_bytes_; }, terms_);
}

Coroutine PairExchange::agree(const Call& call, Agreement& agreement) {
  co_await room();
  std::memcpy(write_header(call), &agreement, sizeof(agreement));
  send(sizeof(agreement), false, false);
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

void PairExchange::send(std::size_t data_bytes, bool rest_out, bool rest_in) {
  const std::size_t bytes = header_bytes_ + data_bytes;
  const std::size_t split = header_bytes_ + first_data_bytes_;
  const std::size_t first = rest_out ? std::min(bytes, split) : bytes;
  channel_.send(Traffic::leader, memory_.get(), first, peer_, sent_);
  if (rest_out)
    channel_.send(Traffic::to_owner, memory_.get() + first, bytes - first, peer_, rest_sent_);
  // Up to the capacity, so that another count causes a mismatch error and not MPI_ERR_TRUNCATE.
  channel_.receive(Traffic::leader, incoming_, capacity_, peer_, received_);
  awaits_rest_ = rest_in;
}

void PairExchange::catch_up() { has_received(); }

bool PairExchange::is_met() {
  const auto is_done = [](MPI_Request& request) {
    return request == MPI_REQUEST_NULL || test(request);
  };
  for (;; --spins_left_) {
    const bool is_sent = is_done(sent_) && is_done(rest_sent_);
    if (is_sent && !needs_receive_) return true;
    if (has_received() && is_done(rest_received_) && is_sent) return true;
    if (spins_left_ == 0) return false;
  }
}

bool PairExchange::has_received() {
  if (received_ == MPI_REQUEST_NULL) return true;
  if (!test(received_)) return false;
  compare();
  if (awaits_rest_) {
    const std::size_t split = header_bytes_ + first_data_bytes_;
    channel_.receive(Traffic::to_owner, incoming_ + split, capacity_ - split, peer_,
                     rest_received_);
  }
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
