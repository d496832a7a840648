#include "comm/nccl/launches.hpp"

namespace meshard::detail {
namespace {

// About the launches that CUDA queues before it blocks, so that the list need not grow in a step.
constexpr std::size_t kSpareLaunches = 1024;

}  // namespace

Launches::Launches(Seconds timeout) : spare_(kSpareLaunches), deadline_(timeout) {}

void Launches::add(const Members& members, const Call& call, cudaStream_t stream) {
  if (spare_.empty()) retire();
  if (spare_.empty()) spare_.emplace_back();
  Launch& launch = spare_.front();
  launch.done.record(stream);
  const auto keep = [](std::string_view text, Name& name) {
    return std::string_view(name.data(), text.copy(name.data(), name.size()));
  };
  launch.members = &members;
  launch.call = call;
  launch.call.stream = keep(call.stream, launch.stream);
  launch.call.subject = keep(call.subject, launch.subject);
  pending_.splice(pending_.end(), spare_, spare_.begin());
}

void Launches::retire() {
  while (!pending_.empty() && pending_.front().done.reached()) {
    spare_.splice(spare_.end(), pending_, pending_.begin());
    deadline_.restart();
  }
}

void Launches::check_deadline() {
  if (pending_.empty() || !deadline_.expired()) return;
  fail(ErrorCode::timeout,
       "{} did not finish on the GPU within {} s; all ranks must make the same calls, in one order "
       "across their groups, and MESHARD_TIMEOUT sets the limit",
       describe_oldest(), deadline_.limit().count());
}

std::string Launches::describe_oldest() const {
  const Launch& launch = pending_.front();
  const std::uint64_t number = launch.call.number;
  return fmt::format("{}: {}{},", launch.members->describe(launch.call),
                     number != 0 ? fmt::format("call {}, ", number) : "",
                     describe(launch.call.signature));
}

}  // namespace meshard::detail
