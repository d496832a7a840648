// How a context's communicators are freed without waiting for its other ranks.

#include <list>
#include <string>
#include <thread>

#include "comm/bootstrap/endpoint.hpp"
#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

constexpr Seconds kLongestWaitForRelease{2.0};

// Over TCP, the first message to a rank leaves only after a handshake, which needs MPI calls.
constexpr Seconds kLongestWaitForLastSends{0.25};

struct ReleasedEndpoints {
  std::mutex mutex;
  std::list<std::shared_ptr<Endpoint>> waiting;
  std::atomic<bool> any_waits = false;
  /// Endpoints on which an MPI call has failed. They are never freed, because MPI may still write
  /// to the buffers of their requests.
  std::list<std::shared_ptr<Endpoint>> broken;
};

// Never destroyed, because MPI_Finalize may be called from an exit handler.
ReleasedEndpoints& released_endpoints() {
  static auto* const released = new ReleasedEndpoints();
  return *released;
}

template <class Done>
void poll_released_until(Seconds limit, const Done& done) {
  for (Deadline deadline(limit); !done() && !deadline.expired();) {
    Endpoint::poll_released();
    if (deadline.waited() < std::chrono::milliseconds(2)) {
      std::this_thread::yield();
    } else {
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    }
  }
}

}  // namespace

// Gives the released endpoints a last chance to be freed in MPI_Finalize, which starts by deleting
// the attributes of MPI_COMM_SELF, newest first. This attribute is older than those that end the
// contexts, so its callback runs after theirs.
void Endpoint::prepare_for_finalize() {
  static std::once_flag once;
  std::call_once(once, [] {
    // Otherwise the first long wait would allocate the list, perhaps in a training step.
    released_endpoints();
    const auto on_delete = [](MPI_Comm /*comm*/, int /*key*/, void* /*value*/, void* /*extra*/) {
      ReleasedEndpoints& released = released_endpoints();
      poll_released_until(kLongestWaitForRelease, [&] { return !released.any_waits; });
      released.any_waits = false;
      return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr),
              "MPI_Comm_create_keyval");
    check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr), "MPI_Comm_set_attr");
    MPI_Comm_free_keyval(&key);
  });
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void Endpoint::release(bool all_are_coming) noexcept {
  ReleasedEndpoints& released = released_endpoints();
  {
    const std::lock_guard lock(released.mutex);
    released.waiting.push_back(shared_from_this());
    released.any_waits = true;
  }
  poll_released();
  poll_released_until(all_are_coming ? kLongestWaitForRelease : kLongestWaitForLastSends,
                      [&] { return is_freed_ || (!all_are_coming && abandoned_requests() == 0); });
}

void Endpoint::poll_released() noexcept {
  ReleasedEndpoints& released = released_endpoints();
  if (!released.any_waits) return;
  const std::unique_lock lock(released.mutex, std::try_to_lock);
  if (!lock) return;
  for (auto next = released.waiting.begin(); next != released.waiting.end();) {
    const auto endpoint = next++;
    try {
      if ((*endpoint)->advance_release()) released.waiting.erase(endpoint);
    } catch (...) {
      released.broken.splice(released.broken.end(), released.waiting, endpoint);
    }
  }
  released.any_waits = !released.waiting.empty();
}

// A rank sends nothing after it has joined the reduction, so totals of zero prove that no message
// or request is left. With any other totals, all ranks start another reduction.
bool Endpoint::advance_release() {
  // Cancel first, so that no abandoned receive takes a message between a probe and its receive.
  stop_expecting();
  reap();
  discard_arrivals(Plane::data);
  discard_arrivals(Plane::control);
  if (vote_ == MPI_REQUEST_NULL) {
    totals_ = {unmatched_, static_cast<std::int64_t>(abandoned_requests())};
    check_mpi(MPI_Iallreduce(MPI_IN_PLACE, totals_.data(), 2, MPI_INT64_T, MPI_SUM,
                             comm(Plane::data), &vote_),
              "MPI_Iallreduce");
  }
  if (!test(vote_) || totals_[0] != 0 || totals_[1] != 0) return false;
  for (MPI_Comm& each : comms_) MPI_Comm_free(&each);
  is_freed_ = true;
  return true;
}

void Endpoint::discard_arrivals(Plane plane) {
  while (const std::optional<Arrival> arrival = probe(plane, MPI_ANY_SOURCE, MPI_ANY_TAG)) {
    const auto buffer = std::make_shared<std::string>(arrival->bytes, '\0');
    MPI_Request request = MPI_REQUEST_NULL;
    receive(plane, buffer->data(), buffer->size(), arrival->rank, arrival->tag, request);
    // The receive has matched a message, so there is nothing to cancel.
    if (!test(request)) abandon(request, /*receives=*/false, buffer);
  }
}

}  // namespace meshard::detail
