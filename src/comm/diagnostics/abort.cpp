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

// How long the rank that prints waits for the other ranks before it ends them by force.
constexpr Seconds kGrace{3.0};

/// 0 for an error that is a cause, and more for a consequence. An NCCL error is often only the
/// result of a peer's abort.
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

/// Gives mpirun time to forward the error message. It ends the whole job as soon as any rank exits.
void wait_for_the_message(bool has_printed) {
  std::this_thread::sleep_for(has_printed ? kGrace / 20 : kGrace);
}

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

void AbortProtocol::throw_if_aborting() {
  // Another thread that holds the lock is reading the notices, or is ending the job.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !is_reading_) return;
  read_notices();
  if (best_notice_) {
    fail(ErrorCode::peer_failed, "the job is ending: {}", best_notice_->text.data());
  }
}

AbortProtocol::Election AbortProtocol::print_on_one_rank(const std::exception& error) {
  const int rank = endpoint_->rank();
  const int size = endpoint_->size();
  std::string message = error.what();
  if (ranks_in(MPI_COMM_WORLD) > 1 && !message.starts_with("rank "))
    message = fmt::format("{}: {}", self_label_, message);

  Notice own{.precedence = rank + (distance_from_the_cause(error) * size)};
  first_line(message).copy(own.text.data(), own.text.size() - 1);
  spread(own);

  reporter_ = own.precedence;
  MPI_Request election = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &reporter_, 1, MPI_INT64_T, MPI_MIN,
                 endpoint_->comm(Endpoint::Plane::control), &election);
  bool all_arrived = wait(election, grace_after(error));
  // A rank with a better notice will end the job. This second wait expires only if that rank
  // cannot.
  if (!all_arrived && best_notice_->precedence != own.precedence) {
    all_arrived = wait(election, 3 * kGrace);
  }
  const bool has_printed = !all_arrived || reporter_ == own.precedence;
  if (has_printed) print_error(message);
  return {.all_arrived = all_arrived, .has_printed = has_printed};
}

void AbortProtocol::abort(const std::exception& error) {
  const std::lock_guard lock(mutex_);
  const Election election = print_on_one_rank(error);
  if (election.all_arrived && endpoint_->size() == ranks_in(MPI_COMM_WORLD)) {
    MPI_Finalize();
    std::exit(EXIT_FAILURE);
  }
  abort_job(election.has_printed);
}

void AbortProtocol::exit_at_once(const Error& error, bool may_call_mpi) noexcept {
  // A thread in abort() never releases the lock. It prints its own error, but may then hang in an
  // exit handler.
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
  wait_for_the_message(!election || election->has_printed);
  // The launcher ends the other ranks.
  std::_Exit(EXIT_FAILURE);
}

void AbortProtocol::read_notices() {
  while (const std::optional arrival =
             endpoint_->probe(Endpoint::Plane::control, MPI_ANY_SOURCE, tag_)) {
    Notice notice;
    MPI_Request request = MPI_REQUEST_NULL;
    endpoint_->receive(Endpoint::Plane::control, &notice, sizeof(Notice), arrival->rank, tag_,
                       request);
    // A message this short has arrived whole.
    check_mpi(MPI_Wait(&request, MPI_STATUS_IGNORE), "MPI_Wait");
    spread(notice);
  }
}

void AbortProtocol::spread(const Notice& notice) {
  if (best_notice_ && best_notice_->precedence <= notice.precedence) return;
  best_notice_ = std::make_shared<const Notice>(notice);
  for (const int peer : gossip_partners(endpoint_->rank(), endpoint_->size())) {
    MPI_Request request = MPI_REQUEST_NULL;
    try {
      endpoint_->send(Endpoint::Plane::control, best_notice_.get(), sizeof(Notice), peer, tag_,
                      request);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch)
      // That peer may be dead, and the others must still get the notice.
    }
    endpoint_->abandon(request, /*receives=*/false, best_notice_);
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
