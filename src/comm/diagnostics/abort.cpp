#include "comm/diagnostics/abort.hpp"

#include <cstdio>
#include <cstdlib>
#include <optional>
#include <string>
#include <thread>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/diagnostics/control_channel.hpp"

namespace meshard::detail {
namespace {

// How long the speaker waits for the other ranks before it ends them by force.
constexpr Seconds kGrace{3.0};

/// 0 for a cause of its own. An error of NCCL's is often the echo of a peer's abort.
std::int64_t distance_from_the_cause(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  if (ours == nullptr) return 0;
  if (ours->code() == ErrorCode::peer_failed) return 2;
  return ours->code() == ErrorCode::nccl ? 1 : 0;
}

/// A rank that has missed a deadline is unlikely to come now.
Seconds grace_after(const std::exception& error) {
  const auto* ours = dynamic_cast<const Error*>(&error);
  const bool rank_is_lost =
      ours != nullptr && (ours->code() == ErrorCode::timeout || ours->code() == ErrorCode::nccl);
  return rank_is_lost ? kGrace / 3 : kGrace;
}

/// Lets mpirun pass the speaker's message on, before the end of a rank makes it end the job.
void wait_for_the_message(bool speaks) {
  std::this_thread::sleep_for(speaks ? kGrace / 20 : kGrace);
}

bool spans_the_job(MPI_Comm comm) { return ranks_in(comm) == ranks_in(MPI_COMM_WORLD); }

}  // namespace

void print_error(std::string_view message) {
  std::fflush(stdout);
  const std::string line = fmt::format("error: {}\n", printable_lines(message));
  std::fputs(line.c_str(), stderr);
}

void abort_job(bool has_printed) {
  wait_for_the_message(has_printed);
  MPI_Abort(MPI_COMM_WORLD, EXIT_FAILURE);
  std::_Exit(EXIT_FAILURE);
}

void AbortProtocol::throw_if_posted() {
  if (comm_ == MPI_COMM_NULL) return;
  const std::lock_guard lock(mutex_);
  read_notices();
  if (!notices_.empty()) {
    fail(ErrorCode::peer_failed, "the job is ending: {}", notices_.back().text.data());
  }
}

AbortProtocol::Election AbortProtocol::print_on_one_rank(const std::exception& error) {
  const int rank = rank_in(comm_);
  const int size = ranks_in(comm_);
  std::string message = error.what();
  if (size > 1 && !message.starts_with("rank "))
    message = fmt::format("rank {}: {}", rank, message);

  Notice own{.precedence = rank + (distance_from_the_cause(error) * size)};
  first_line(message).copy(own.text.data(), own.text.size() - 1);
  spread(own);

  speaker_ = own.precedence;
  MPI_Request election = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &speaker_, 1, MPI_INT64_T, MPI_MIN, comm_, &election);
  bool all_came = wait(election, grace_after(error));
  // The speaker will end this rank; the second wait runs out only if it cannot.
  if (!all_came && notices_.back().precedence != own.precedence) {
    all_came = wait(election, 3 * kGrace);
  }
  const bool speaks = !all_came || speaker_ == own.precedence;
  if (speaks) print_error(message);
  return {.all_came = all_came, .speaks = speaks};
}

void AbortProtocol::abort(const std::exception& error) {
  const std::lock_guard lock(mutex_);
  const Election election = print_on_one_rank(error);
  if (election.all_came && spans_the_job(comm_)) {
    MPI_Finalize();
    std::exit(EXIT_FAILURE);
  }
  abort_job(election.speaks);
}

void AbortProtocol::exit_at_once(const Error& error, bool may_call_mpi) noexcept {
  // A thread in abort() keeps the lock and has its own report, but may hang in an exit handler.
  for (Deadline deadline(5 * kGrace); !mutex_.try_lock();) {
    if (deadline.expired()) std::_Exit(EXIT_FAILURE);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  std::optional<Election> election;
  try {
    if (may_call_mpi) election = print_on_one_rank(error);
  } catch (...) {  // NOLINT(bugprone-empty-catch): this rank then prints the error itself.
  }
  if (!election) print_error(error.what());
  wait_for_the_message(!election || election->speaks);
  // The launcher ends the other ranks.
  std::_Exit(EXIT_FAILURE);
}

void AbortProtocol::read_notices() {
  for (;;) {
    int found = 0;
    MPI_Status status;
    check_mpi(MPI_Iprobe(MPI_ANY_SOURCE, tag_, comm_, &found, &status), "MPI_Iprobe");
    if (found == 0) return;
    Notice notice;
    check_mpi(MPI_Recv(&notice, sizeof(Notice), MPI_BYTE, status.MPI_SOURCE, tag_, comm_,
                       MPI_STATUS_IGNORE),
              "MPI_Recv");
    spread(notice);
  }
}

void AbortProtocol::spread(const Notice& notice) {
  if (!notices_.empty() && notices_.back().precedence <= notice.precedence) return;
  notices_.push_back(notice);
  for (const int peer : gossip_partners(rank_in(comm_), ranks_in(comm_))) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(&notices_.back(), sizeof(Notice), MPI_BYTE, peer, tag_, comm_, &request);
    MPI_Request_free(&request);
  }
}

bool AbortProtocol::wait(MPI_Request& request, Seconds limit) {
  Deadline deadline(limit);
  while (!test(request)) {
    read_notices();
    if (deadline.expired()) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return true;
}

}  // namespace meshard::detail
