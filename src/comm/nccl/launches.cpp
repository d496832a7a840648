#include "comm/nccl/launches.hpp"

namespace meshard::detail {
namespace {

// About the launches that CUDA queues before it blocks, so that the list need not grow in a step.
constexpr std::size_t kSpareLaunches = 1024;

// CUDA's times are floats, which blur below a microsecond beyond this.
constexpr Seconds kOldestAnchor{4.0};

}  // namespace

Launches::Launch::Launch(bool timed)
    : begun(timed ? std::make_unique<Marker>(timed) : nullptr),
      done(std::make_unique<Marker>(timed)) {}

Launches::Launches(Watch& watch, const Options& options)
    : watch_(watch),
      options_(options),
      deadline_(options.timeout),
      anchor_(std::make_unique<Marker>(options.timed)) {
  while (spare_.size() < kSpareLaunches) spare_.emplace_back(options_.timed);
  watch.recorder().reserve(kSpareLaunches);
}

void Launches::begin(const Call& call, cudaStream_t stream) {
  if (spare_.empty()) retire();
  if (spare_.empty()) spare_.emplace_back(options_.timed);
  Launch& launch = spare_.front();
  // NCCL may already wait for peers while it enqueues.
  Recorder::start(*call.record);
  launch.enqueued = Clock::now();
  if (launch.begun) launch.begun->record(stream);
}

void Launches::add(const Members& members, const Call& call, cudaStream_t stream) {
  Launch& launch = spare_.front();
  launch.done->record(stream);
  launch.members = &members;
  launch.call = call;
  // A name's owner may end before the GPU's work does.
  launch.call.stream = call.record->operation.stream.view();
  launch.call.subject = call.record->operation.subject.view();
  call.record->set_stage(Stage::queued);
  pending_.splice(pending_.end(), spare_, spare_.begin());
}

void Launches::retire() {
  while (!pending_.empty() && pending_.front().done->reached()) {
    finish(pending_.front());
    spare_.splice(spare_.end(), pending_, pending_.begin());
    deadline_.restart();
  }
  if (pending_.empty()) return;
  const Launch& oldest = pending_.front();
  if (!oldest.begun || oldest.begun->reached()) oldest.call.record->set_stage(Stage::running);
}

void Launches::finish(Launch& launch) {
  Record& record = *launch.call.record;
  if (!launch.begun) {
    watch_.recorder().finish(record, {});
    return;
  }
  const Clock::duration took = launch.done->time_since(*launch.begun);
  Clock::time_point ended = Clock::now();
  if (record.track != 0) {
    const Clock::duration since =
        anchor_time_ ? launch.done->time_since(*anchor_) : Clock::duration{};
    // It ran between being enqueued and being seen to end, which corrects the anchor and its drift.
    ended = std::min(std::max(anchor_time_.value_or(ended) + since, launch.enqueued + took), ended);
    const bool renews = !anchor_time_ || since > kOldestAnchor;
    if (renews) anchor_.swap(launch.done);
    anchor_time_ = renews ? ended : ended - since;
    record.began = ended - took;
  }
  watch_.recorder().finish(record, took, ended);
}

void Launches::check_deadline() {
  if (pending_.empty()) return;
  if (deadline_.expired()) {
    fail(ErrorCode::timeout, "{} did not finish on the GPU within {} s", describe_oldest(),
         deadline_.limit().count());
  }
  try {
    watch_.check_refusals(pending_.front().call.record->operation, deadline_.waited(),
                          options_.mpi_from_any_thread);
  } catch (const Error& error) {
    throw prefixed(describe_oldest() + " cannot finish", error);
  }
}

void Launches::give_up() noexcept {
  for (const Launch& launch : pending_) watch_.recorder().give_up(*launch.call.record);
  spare_.splice(spare_.end(), pending_);
}

std::string Launches::describe_oldest() const {
  const Launch& launch = pending_.front();
  const std::uint64_t number = launch.call.number;
  return fmt::format("{}: {}{},", launch.members->describe(launch.call),
                     number != 0 ? fmt::format("call {}, ", number) : "",
                     describe(launch.call.signature));
}

}  // namespace meshard::detail
