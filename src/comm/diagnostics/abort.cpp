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
  // Another thread that holds the lock is reading the notices, or is ending the job.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || !endpoint_) return;
  read_notices();
  if (leading_) {
    fail(ErrorCode::peer_failed, "the job is ending: {}", leading_->text.data());
  }
}

AbortProtocol::Election AbortProtocol::print_on_one_rank(const std::exception& error) {
  const int rank = endpoint_->rank();
  const int size = endpoint_->size();
  std::string message = error.what();
  if (ranks_in(MPI_COMM_WORLD) > 1 && !message.starts_with("rank "))
    message = fmt::format("{}: {}", own_label_, message);

  Notice own{.precedence = rank + (distance_from_the_cause(error) * size)};
  first_line(message).copy(own.text.data(), own.text.size() - 1);
  spread(own);

  speaker_ = own.precedence;
  MPI_Request election = MPI_REQUEST_NULL;
  MPI_Iallreduce(MPI_IN_PLACE, &speaker_, 1, MPI_INT64_T, MPI_MIN,
                 endpoint_->comm(Endpoint::Plane::control), &election);
  bool all_came = wait(election, grace_after(error));
  // The speaker will end this rank; the second wait runs out only if it cannot.
  if (!all_came && leading_->precedence != own.precedence) {
    all_came = wait(election, 3 * kGrace);
  }
  const bool speaks = !all_came || speaker_ == own.precedence;
  if (speaks) print_error(message);
  return {.all_came = all_came, .speaks = speaks};
}

void AbortProtocol::abort(const std::exception& error) {
  const std::lock_guard lock(mutex_);
  const Election election = print_on_one_rank(error);
  if (election.all_came && endpoint_->size() == ranks_in(MPI_COMM_WORLD)) {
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
  if (leading_ && leading_->precedence <= notice.precedence) return;
  leading_ = std::make_shared<const Notice>(notice);
  for (const int peer : gossip_partners(endpoint_->rank(), endpoint_->size())) {
    MPI_Request request = MPI_REQUEST_NULL;
    try {
      endpoint_->send(Endpoint::Plane::control, leading_.get(), sizeof(Notice), peer, tag_,
                      request);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that rank may be dead, and the others
                              // must still hear.
    }
    endpoint_->abandon(request, /*receives=*/false, leading_);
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
