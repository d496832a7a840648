// Two ranks on two nodes whose long call fails while MPI may have their buffers:
// direct-buffers-job FAULT CALL. jobs_test.cpp runs it.

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <thread>

#include "meshard/meshard.hpp"

namespace {

namespace ms = meshard;

constexpr std::size_t kCount = std::size_t{1} << 21;

enum class Stop : std::uint8_t { never, after_a_long_receive, now };

std::atomic<Stop>& stop() {
  static std::atomic<Stop> when = Stop::never;
  return when;
}

/// A rank that catches the error reuses its input, as any program may.
void call_and_report(const ms::Context& context, const std::string& call) {
  std::vector<int> input(kCount, 1);
  std::vector<int> output(2 * kCount);
  const ms::Group world = context.world();
  try {
    if (call == "all_gather") world.all_gather(input, output);
    if (call == "send") context.rank() == 0 ? world.send(input, 1) : world.recv(input, 0);
    if (call == "recv") context.rank() == 0 ? world.recv(input, 1) : world.send(input, 0);
    fmt::print("rank {} has a result\n", context.rank());
  } catch (const ms::Error&) {
    std::ranges::fill(input, 2);
    fmt::print("rank {} has an error\n", context.rank());
  }
  std::fflush(stdout);
  if (context.rank() == 0) MPI_Barrier(MPI_COMM_WORLD);
}

void run_job(const ms::Context& context, const std::string& fault, const std::string& call) {
  const bool has_fault = context.rank() == 1;
  if (fault == "stops") {
    if (has_fault) stop() = Stop::after_a_long_receive;
    call_and_report(context, call);
  } else if (fault == "comes_late") {
    if (has_fault) MPI_Barrier(MPI_COMM_WORLD);
    call_and_report(context, call);
    // Or rank 0 could end the job before the late rank has reported.
    MPI_Barrier(MPI_COMM_WORLD);
  } else {
    const ms::Stream side = context.make_stream("side");
    const ms::Buffer values = context.world().allocate(8 * kCount, ms::DType::i32);
    for (int turn = 0; turn < 10; ++turn)
      context.world().all_reduce(values, values, {.stream = side});
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    if (has_fault) throw std::runtime_error("the user's own error");
    side.synchronize();
  }
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
int MPI_Irecv(void* room, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (stop() == Stop::never || count < 100'000)
    return PMPI_Irecv(room, count, type, from, tag, comm, request);
  stop() = Stop::now;
  *request = MPI_REQUEST_NULL;
  return MPI_SUCCESS;
}

int MPI_Testall(int count, MPI_Request* requests, int* done, MPI_Status* statuses) {
  if (stop() == Stop::now) std::this_thread::sleep_for(std::chrono::minutes(5));
  return PMPI_Testall(count, requests, done, statuses);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

// NOLINTNEXTLINE(bugprone-exception-escape): ms::run catches what its body throws.
int main(int argc, char** argv) {
  if (argc != 3) return 2;
  return ms::run(argc, argv,
                 [&](const ms::Context& context) { run_job(context, argv[1], argv[2]); },
                 {.pretend_nodes = {0, 1}, .network = ms::Network::fast});
}
