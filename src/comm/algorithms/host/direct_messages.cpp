#include "comm/algorithms/host/direct_messages.hpp"

#include <thread>

#include "comm/algorithms/inter_node/direct_buffers.hpp"

namespace meshard::detail {
namespace {

constexpr std::uint8_t kAccepted = 1;
constexpr std::uint8_t kDeclined = 0;

// A fraction of a second on any fast network, so that a long transfer shows progress.
constexpr std::size_t kLongestDirectMessage = std::size_t{64} << 20;

template <class AnyView, class Body>
void for_each_message(AnyView buffer, const Body& body) {
  const std::size_t count = elements_in(kLongestDirectMessage, buffer.dtype());
  for (std::size_t done = 0; done < buffer.count(); done += count) body(clamp(buffer, done, count));
}

}  // namespace

DirectMessages::DirectMessages(const GroupChannel& channel)
    : sending(channel, 16), receiving(channel, 16), channel_(channel) {}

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
  channel_.signal(Traffic::answer, kAccepted, from);
}

void DirectMessages::decline(int from) const { channel_.signal(Traffic::answer, kDeclined, from); }

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
std::weak_ptr<const void> DirectMessages::give_up() noexcept {
  try {
    const auto is_done = [&] { return receiving.is_met() && (awaits_answer_ || sending.is_met()); };
    for (Deadline stalled(kGracePeriod); !is_done() && !stalled.expired();
         std::this_thread::yield()) {
      if (receiving.has_advanced() || sending.has_advanced()) stalled = Deadline(kGracePeriod);
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the call has failed already.
  }
  const std::shared_ptr<const void> callers = std::make_shared<char>();
  const BufferKeeper keeper = [&](ConstView buffer) {
    return buffer.data() == answer_.get() ? std::shared_ptr<const void>(answer_) : callers;
  };
  sending.abandon(keeper);
  receiving.abandon(keeper);
  return callers;
}

}  // namespace meshard::detail
