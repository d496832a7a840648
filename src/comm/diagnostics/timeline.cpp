#include "comm/diagnostics/timeline.hpp"

#include <optional>

#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/diagnostics/output_files.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kStartingTheTrace = "starting the trace";
constexpr std::string_view kAligningClocks = "aligning the clocks";
constexpr std::string_view kWritingTheTrace = "writing the trace";
constexpr int kClockProbes = 16;
constexpr std::size_t kLongestTracePiece = std::size_t{1} << 30;

/// By rank: the rank against which it sets its clock. The first ranks of the nodes form a binomial
/// tree, which keeps the paths short, since errors add up along a path. Every other rank uses the
/// first rank of its node.
std::vector<int> clock_parents(const Topology& topology) {
  std::vector<int> first_of_node;
  std::vector<int> parents;
  for (const int node : topology.node_of) {
    const bool is_first = node == std::ssize(first_of_node);
    if (is_first) first_of_node.push_back(static_cast<int>(parents.size()));
    parents.push_back(first_of_node[is_first ? node & (node - 1) : node]);
  }
  return parents;
}

}  // namespace

void Timeline::begin(const std::string& path) {
  everyone_.all_or_none(kStartingTheTrace, [&] {
    if (topology_.rank == 0) path_ = claim_trace_file(path);
  });
  path_ = everyone_.broadcast(kStartingTheTrace, path_.string(), 0);
  const std::uint64_t now =
      everyone_.broadcast_number(kStartingTheTrace, Clock::now().time_since_epoch().count(), 0);
  first_ = read_clocks();
  clock_.zero = first_.own - (first_.of_rank_0 - Clock::time_point(Clock::duration(now)));
  is_due_ = true;
}

Timeline::Reading Timeline::read_clocks() {
  const std::vector<int> parents = clock_parents(topology_);
  const SetupWaits::Step step(waits_, kAligningClocks);
  const Clock::time_point now = Clock::now();
  const Reading reading =
      topology_.rank == 0 ? Reading{now, now} : query_parent_clock(parents[topology_.rank], step);
  // Highest rank first, because those children have the most descendants.
  for (int child = static_cast<int>(parents.size()) - 1; child > topology_.rank; --child) {
    if (parents[child] == topology_.rank) {
      serve_clock_to_child(child, reading.own - reading.of_rank_0, step);
    }
  }
  return reading;
}

// The parent reads its clock at some time during the round trip, so the shortest trip gives the
// best estimate.
Timeline::Reading Timeline::query_parent_clock(int parent, const SetupWaits::Step& step) {
  Clock::duration quickest = Clock::duration::max();
  Reading best;
  for (int probe = 0; probe < kClockProbes; ++probe) {
    const Clock::time_point asked = Clock::now();
    transfer(/*sends=*/true, nullptr, 0, parent, step);
    transfer(/*sends=*/false, &buffers_->time, sizeof(buffers_->time), parent, step);
    const Clock::duration trip = Clock::now() - asked;
    if (trip >= quickest) continue;
    quickest = trip;
    best = {asked + (trip / 2), Clock::time_point(Clock::duration(buffers_->time))};
  }
  // Ranks on one machine share a clock, unless one is in a time namespace. With a shared clock, the
  // parent's own offset from rank 0 is better than the estimate.
  transfer(/*sends=*/false, &buffers_->time, sizeof(buffers_->time), parent, step);
  const Clock::time_point if_shared = best.own - Clock::duration(buffers_->time);
  if (topology_.host_of(parent) == topology_.host_of(topology_.rank) &&
      std::chrono::abs(if_shared - best.of_rank_0) <= quickest) {
    best.of_rank_0 = if_shared;
  }
  return best;
}

void Timeline::serve_clock_to_child(int child, Clock::duration ahead,
                                    const SetupWaits::Step& step) {
  for (int probe = 0; probe < kClockProbes; ++probe) {
    transfer(/*sends=*/false, nullptr, 0, child, step);
    buffers_->time = (Clock::now() - ahead).time_since_epoch().count();
    transfer(/*sends=*/true, &buffers_->time, sizeof(buffers_->time), child, step);
  }
  buffers_->time = ahead.count();
  transfer(/*sends=*/true, &buffers_->time, sizeof(buffers_->time), child, step);
}

void Timeline::transfer(bool sends, void* data, std::size_t bytes, int peer,
                        const SetupWaits::Step& step) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (sends) {
    endpoint_.send(Endpoint::Plane::control, data, bytes, peer, timeline_tag, request);
  } else {
    endpoint_.receive(Endpoint::Plane::control, data, bytes, peer, timeline_tag, request);
  }
  try {
    step.wait_until([&] { return test(request); });
  } catch (...) {
    endpoint_.abandon(request, !sends, buffers_);
    throw;
  }
}

void Timeline::finish() {
  if (!is_due_) return;
  // Clocks drift apart by some microseconds a second.
  const Reading last = read_clocks();
  clock_.rate = Seconds(last.of_rank_0 - first_.of_rank_0) / Seconds(last.own - first_.own);
  std::exception_ptr failure;
  {
    const SetupWaits::Step step(waits_, kWritingTheTrace);
    collect(step, failure);
  }
  is_due_ = false;
  buffers_->text = {};
  everyone_.all_or_none(kWritingTheTrace, [&] {
    if (failure) std::rethrow_exception(failure);
  });
}

// Rank 0 requests one rank's text at a time, which bounds its memory.
void Timeline::collect(const SetupWaits::Step& step, std::exception_ptr& failure) {
  const auto move_text = [&](bool sends, int peer) {
    transfer(!sends, nullptr, 0, peer, step);
    buffers_->length = buffers_->text.size();
    transfer(sends, &buffers_->length, sizeof(buffers_->length), peer, step);
    buffers_->text.resize(buffers_->length);
    for (std::size_t at = 0; at < buffers_->length; at += kLongestTracePiece) {
      transfer(sends, &buffers_->text[at], std::min(buffers_->length - at, kLongestTracePiece),
               peer, step);
    }
  };
  buffers_->text = own_events();
  if (topology_.rank != 0) {
    move_text(/*sends=*/true, 0);
    return;
  }
  // Rank 0 receives from all ranks even if a write fails, so that none of them is left waiting.
  const auto attempt = [&](const auto& write) {
    try {
      if (!failure) write();
    } catch (const Error&) {
      failure = std::current_exception();
    }
  };
  std::unique_ptr<OutputFile> file;
  attempt([&] { file = std::make_unique<OutputFile>(path_); });
  for (int rank = 0; rank < std::ssize(topology_.node_of); ++rank) {
    if (rank > 0) move_text(/*sends=*/false, rank);
    attempt([&] {
      file->write(rank == 0 ? kTraceHead : kBetweenEvents);
      file->write(buffers_->text);
    });
  }
  attempt([&] {
    file->write(kTraceTail);
    file->commit();
  });
}

void Timeline::finish_alone() {
  if (!std::exchange(is_due_, false)) return;
  OutputFile file(with_infix(path_, fmt::format("rank-{}", topology_.rank)));
  file.write(kTraceHead);
  file.write(own_events());
  file.write(kTraceTail);
  file.commit();
}

std::string Timeline::own_events() const {
  return trace_events(trace_.contents(), clock_, topology_.rank, topology_.host_of(topology_.rank));
}

}  // namespace meshard::detail
