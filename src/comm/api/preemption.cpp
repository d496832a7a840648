#include "meshard/preemption.hpp"

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <mutex>

#include "comm/api/communicator.hpp"

namespace meshard {
namespace {

/// What the process does with one signal, while any Preemption lives.
struct CaughtSignal {
  int number;
  std::atomic<unsigned> arrivals = 0;
  struct sigaction before{};
};

std::array<CaughtSignal, 2> caught_signals = {{{SIGUSR1}, {SIGTERM}}};
std::mutex catching_mutex;
int catchers = 0;

// An earlier handler is not called: those of some network libraries end the process.
void note_signal(int number) { ++caught_signals[number == SIGTERM ? 1 : 0].arrivals; }

}  // namespace

struct detail::PreemptionState {
  explicit PreemptionState(Group ranks) : group(std::move(ranks)) {
    static_cast<void>(Access::state(group));
    const std::lock_guard lock(catching_mutex);
    for (std::size_t index = 0; index < caught_signals.size(); ++index)
      arrivals_before[index] = caught_signals[index].arrivals;
    if (catchers++ > 0) return;
    struct sigaction action{};
    action.sa_handler = note_signal;
    // Or the signal would make the application's reads and writes fail.
    action.sa_flags = SA_RESTART;
    for (CaughtSignal& caught : caught_signals) sigaction(caught.number, &action, &caught.before);
  }
  PreemptionState(const PreemptionState&) = delete;
  PreemptionState& operator=(const PreemptionState&) = delete;

  ~PreemptionState() {
    const std::lock_guard lock(catching_mutex);
    if (--catchers > 0) return;
    for (const CaughtSignal& caught : caught_signals) {
      struct sigaction present{};
      sigaction(caught.number, nullptr, &present);
      // A handler that the program has set since then stays.
      if (present.sa_handler == note_signal) sigaction(caught.number, &caught.before, nullptr);
    }
  }

  static constexpr std::int32_t kNoReason = -1;

  Group group;
  std::array<unsigned, 2> arrivals_before{};
  std::atomic<bool> is_requested = false;
  std::int32_t agreed = kNoReason;  ///< A signal's number, or 0 for a request.
};

Preemption::Preemption(Group group)
    : state_(std::make_shared<detail::PreemptionState>(std::move(group))) {}

bool Preemption::should_stop(Caller caller) {
  detail::PreemptionState& state = detail::Access::state(*this);
  if (state.agreed != detail::PreemptionState::kNoReason) return true;
  std::int32_t reason = state.is_requested ? 0 : detail::PreemptionState::kNoReason;
  for (std::size_t index = 0; index < caught_signals.size(); ++index) {
    if (caught_signals[index].arrivals != state.arrivals_before[index])
      reason = caught_signals[index].number;
  }
  const View vote(&reason, 1);
  detail::Access::state(state.group)
      .submit({.collective = detail::Collective::all_reduce,
               .input = vote,
               .output = vote,
               .op = Op::max},
              {.subject = "Preemption::should_stop", .caller = caller}, nullptr);
  state.agreed = reason;
  return reason != detail::PreemptionState::kNoReason;
}

void Preemption::request_stop() { detail::Access::state(*this).is_requested = true; }

int Preemption::signal() const { return std::max(detail::Access::state(*this).agreed, 0); }

}  // namespace meshard
