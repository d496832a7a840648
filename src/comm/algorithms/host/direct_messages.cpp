#include "comm/algorithms/host/direct_messages.hpp"

#include <thread>

#include "comm/algorithms/inter_node/direct_buffers.hpp"
#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

constexpr std::uint8_t kAccepted = 1;
constexpr std::uint8_t kDeclined = 0;

// MPI counts bytes in an int.
constexpr std::size_t kLongestDirectMessage = std::size_t{1} << 30;

template <class AnyView, class Body>
void for_each_message(AnyView buffer, const Body& body) {
  const std::size_t count = elements_in(kLongestDirectMessage, buffer.dtype());
  for (std::size_t done = 0; done < buffer.count(); done += count) body(clamp(buffer, done, count));
}

}  // namespace

DirectMessages::DirectMessages(const GroupChannel& channel)
    : sending(channel, 1), receiving(channel, 1), channel_(channel) {}

void DirectMessages::await_answer(int to) {
  sending.receive({answer_.get(), 1}, to, Traffic::answer);
  awaits_answer_ = true;
}

bool DirectMessages::send_if_accepted(ConstView input, int to) {
  awaits_answer_ = false;
  if (*answer_ != kAccepted) return false;
  for_each_message(input, [&](ConstView piece) { sending.send(piece, to, Traffic::direct); });
  return true;
}

void DirectMessages::accept(View output, int from) {
  for_each_message(output, [&](View piece) { receiving.receive(piece, from, Traffic::direct); });
  answer(kAccepted, from);
}

void DirectMessages::decline(int from) const { answer(kDeclined, from); }

// `value` is a constant, which outlives the message.
void DirectMessages::answer(const std::uint8_t& value, int to) const {
  MPI_Request request = MPI_REQUEST_NULL;
  channel_.send(Traffic::answer, &value, 1, to, request);
  check_mpi(MPI_Request_free(&request), "MPI_Request_free");
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
std::weak_ptr<const void> DirectMessages::give_up() noexcept {
  try {
    const auto is_done = [&] { return receiving.is_met() && (awaits_answer_ || sending.is_met()); };
    for (Deadline deadline(kLinger); !is_done() && !deadline.expired();) std::this_thread::yield();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call has failed already.
  }
  const std::shared_ptr<const void> callers = std::make_shared<char>();
  const Keeper keeper = [&](ConstView buffer) {
    return buffer.data() == answer_.get() ? std::shared_ptr<const void>(answer_) : callers;
  };
  sending.abandon(keeper);
  receiving.abandon(keeper);
  return callers;
}

}  // namespace meshard::detail
