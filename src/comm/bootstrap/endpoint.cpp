#include "comm/bootstrap/endpoint.hpp"

#include <climits>
#include <utility>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

int as_mpi_count(std::size_t bytes) {
  if (bytes > INT_MAX) [[unlikely]]
    fail(ErrorCode::mpi, "a message of {} bytes is too long for MPI", bytes);
  return static_cast<int>(bytes);
}

}  // namespace

Endpoint::Endpoint(MPI_Comm data, MPI_Comm control)
    : comms_{data, control}, rank_(rank_in(data)), size_(ranks_in(data)) {
  prepare_for_finalize();
}

void Endpoint::send(Plane plane, const void* data, std::size_t bytes, int rank, int tag,
                    MPI_Request& request, bool synchronous) {
  const auto start = synchronous ? MPI_Issend : MPI_Isend;
  check_mpi(start(data, as_mpi_count(bytes), MPI_BYTE, rank, tag, comm(plane), &request),
            "MPI_Isend");
  unmatched_.fetch_add(1, std::memory_order_relaxed);
}

void Endpoint::receive(Plane plane, void* buffer, std::size_t bytes, int rank, int tag,
                       MPI_Request& request) {
  check_mpi(MPI_Irecv(buffer, as_mpi_count(bytes), MPI_BYTE, rank, tag, comm(plane), &request),
            "MPI_Irecv");
  unmatched_.fetch_sub(1, std::memory_order_relaxed);
}

std::optional<Endpoint::Arrival> Endpoint::probe(Plane plane, int rank, int tag) const {
  int found = 0;
  MPI_Status status;
  check_mpi(MPI_Iprobe(rank, tag, comm(plane), &found, &status), "MPI_Iprobe");
  if (found == 0) return std::nullopt;
  int bytes = 0;
  MPI_Get_count(&status, MPI_BYTE, &bytes);
  return Arrival{status.MPI_SOURCE, status.MPI_TAG, static_cast<std::size_t>(bytes)};
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void Endpoint::abandon(MPI_Request& request, bool receives,
                       std::shared_ptr<const void> memory) noexcept {
  if (request == MPI_REQUEST_NULL) return;
  const std::lock_guard lock(mutex_);
  // Open MPI cannot cancel a send, so a send stays until its receiver takes or discards it.
  abandoned_.push_back({.request = std::exchange(request, MPI_REQUEST_NULL),
                        .must_cancel = receives,
                        .memory = std::move(memory)});
}

// NOLINTNEXTLINE(bugprone-exception-escape): only for want of a few bytes of memory.
void Endpoint::abandon_expected(MPI_Request& request, std::shared_ptr<const void> memory) noexcept {
  if (request == MPI_REQUEST_NULL) return;
  const std::lock_guard lock(mutex_);
  abandoned_.push_back({.request = std::exchange(request, MPI_REQUEST_NULL),
                        .is_expected = true,
                        .memory = std::move(memory)});
}

void Endpoint::stop_expecting() {
  const std::lock_guard lock(mutex_);
  for (Abandoned& each : abandoned_) each.must_cancel |= std::exchange(each.is_expected, false);
}

void Endpoint::reap() {
  const std::lock_guard lock(mutex_);
  for (Abandoned& each : abandoned_) {
    if (std::exchange(each.must_cancel, false)) {
      MPI_Cancel(&each.request);
      each.was_cancelled = true;
    }
    int done = 0;
    MPI_Status status;
    if (MPI_Test(&each.request, &done, &status) != MPI_SUCCESS) {
      each.request = MPI_REQUEST_NULL;
    } else if (done != 0 && each.was_cancelled) {
      // The cancellation fails if a message has matched the receive first.
      int matched_nothing = 0;
      MPI_Test_cancelled(&status, &matched_nothing);
      unmatched_ += matched_nothing != 0 ? 1 : 0;
    }
  }
  std::erase_if(abandoned_, [](const Abandoned& each) { return each.request == MPI_REQUEST_NULL; });
}

std::size_t Endpoint::abandoned_requests() {
  const std::lock_guard lock(mutex_);
  return abandoned_.size();
}

}  // namespace meshard::detail
