// NCCL's calls that make and end communicators, and register memory.

#include <unistd.h>

#include <algorithm>
#include <cstdlib>

#include "simulator/communicator.hpp"

namespace meshard::sim {
namespace {

/// A collective set-up call, which the host itself attends.
ncclResult_t meet(Communicator& communicator, Meeting meeting, bool claims_success = false) {
  require(!communicator.last || communicator.last->done, "'{}' while a collective is pending",
          meeting.terms[0]);
  return communicator.start(
      [&communicator, own = std::move(meeting)]() mutable { return communicator.attend(own); },
      claims_success);
}

bool a_kernel_ignores_its_abort() {
  return std::ranges::any_of(communicators(), [](const Communicator& each) {
    return !each.mailbox && each.last_ignoring_abort && !each.last_ignoring_abort->done;
  });
}

Meeting introductions(Communicator& communicator) {
  const char* host = std::getenv("NCCL_HOSTID");
  Meeting meeting = communicator.with_all(
      fmt::format("start {} ranks of NCCL {}", communicator.size, simulated_nccl()));
  meeting.data_for = [gpu = fmt::format("{} {}", host != nullptr ? host : "",
                                        visible_gpus().at(communicator.gpu))](int /*peer*/) {
    return gpu;
  };
  meeting.finish = [&communicator](std::map<int, std::string>& gpus) {
    std::set<std::string> distinct;
    for (const auto& [peer, gpu] : gpus) distinct.insert(gpu);
    if (distinct.size() < gpus.size()) communicator.error = ncclInvalidUsage;
    communicator.started = true;
  };
  return meeting;
}

Registration& add_registration(Communicator& communicator, void* buffer, std::size_t bytes,
                               bool is_window) {
  Region* region = region_of(buffer);
  const auto* begin = static_cast<const std::byte*>(buffer);
  if (region == nullptr || region->kind != Kind::nccl ||
      begin + bytes > region->address + region->size) {
    report("only memory from ncclMemAlloc may be registered");
    std::abort();
  }
  require(!is_window || (region->registrations == 0 && (begin - region->address) % 4096 == 0),
          "a window is registered twice, or not at a whole page");
  ++region->registrations;
  ++(is_window ? state().counts.windows : state().counts.registrations);
  return communicator.registrations.emplace_back(region, begin, bytes,
                                                 ++communicator.registrations_made, is_window);
}

ncclResult_t remove_registration(Communicator& communicator, const void* handle) {
  communicator.check_ready("deregistering");
  require(!communicator.last || communicator.last->done, "deregistering under a collective");
  const auto removed = communicator.registrations.remove_if([&](const Registration& each) {
    if (&each != handle) return false;
    --each.region->registrations;
    --(each.is_window ? state().counts.windows : state().counts.registrations);
    return true;
  });
  require(removed == 1, "deregistering what is not registered");
  return ncclSuccess;
}

}  // namespace
}  // namespace meshard::sim

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,misc-misplaced-const)
using namespace meshard::sim;

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }
const char* ncclGetErrorString(ncclResult_t status) {
  return status == ncclRemoteError ? "a peer has gone" : "a simulated error";
}

ncclResult_t ncclGetVersion(int* version) {
  const Locked locked;
  *version = simulated_nccl();
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  return nccl_call(__func__, [&] {
    static int made = 0;
    *id = {};
    // The part after the blank seeds the order of the sums.
    fmt::format("{}-{} {}", getpid(), ++made, state().random()).copy(id->internal, sizeof(*id));
    return ncclSuccess;
  });
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return nccl_call(__func__, [&] {
    const ncclConfig_t fresh = NCCL_CONFIG_INITIALIZER;
    require(config->magic == fresh.magic, "a config must start from NCCL_CONFIG_INITIALIZER");
    require(config->blocking == 0 || simulated_nccl() >= NCCL_VERSION(2, 28, 7),
            "without ncclCommRevoke, a blocking communicator has no deadline");
    refuse_beside_nccl("starting a communicator");
    for (const Communicator& old : communicators()) {
      require(old.id != id.internal, "an id was used for two communicators");
    }
    Communicator& made = communicators().emplace_back(
        Communicator{.id = id.internal, .rank = rank, .size = size, .gpu = current_gpu()});
    made.blocking = config->blocking != 0;
    made.mailbox = std::make_unique<Mailbox>(made.id, rank, size);
    ++state().counts.live_communicators;
    made.open(config->maxCTAs);
    *comm = reinterpret_cast<ncclComm_t>(&made);
    return meet(made, introductions(made));
  });
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* status) {
  return nccl_call(__func__, [&] {
    require(communicator_of(comm).mailbox != nullptr, "a communicator was polled after its end");
    Communicator& communicator = communicator_of(comm);
    *status = communicator.blocking ? communicator.error : communicator.poll();
    return ncclSuccess;
  });
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* size) {
  return nccl_call(__func__, [&] {
    if (unfinished_call() == &communicator_of(comm)) unfinished_call() = nullptr;
    *size = communicator_of(comm).size;
    return ncclSuccess;
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
  return nccl_call(__func__, [&] {
    Communicator& communicator = communicator_of(comm);
    communicator.check_ready("ncclCommFinalize");
    require(communicator.registrations.empty(), "ncclCommFinalize came before deregistering");
    require(communicator.graphs.use_count() == 1, "ncclCommFinalize waits for a live CUDA graph");
    communicator.finalized = true;
    return meet(communicator, communicator.with_all("ncclCommFinalize"));
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
  return nccl_call(__func__, [&] {
    Communicator& communicator = communicator_of(comm);
    communicator.check_ready("ncclCommDestroy");
    require(communicator.finalized, "ncclCommDestroy without ncclCommFinalize has no deadline");
    communicator.close();
    return ncclSuccess;
  });
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 7)
ncclResult_t ncclCommRevoke(ncclComm_t comm, int /*flags*/) {
  return nccl_call(__func__, [&] {
    require(simulated_nccl() >= NCCL_VERSION(2, 28, 7), "this NCCL cannot revoke");
    if (communicator_of(comm).finalized) return ncclInvalidArgument;
    communicator_of(comm).is_revoked = true;
    communicator_of(comm).drop_registrations();
    ++state().counts.revokes;
    return ncclSuccess;
  });
}
#endif

// The real one frees memory, and so waits for the work of all other communicators too.
ncclResult_t ncclCommAbort(ncclComm_t comm) {
  const Locked locked;
  if (!require(communicator_of(comm).mailbox != nullptr, "an abort after the end")) {
    return ncclInvalidArgument;
  }
  require(!communicator_of(comm).is_in_a_call, "an abort frees what a blocking call is using");
  require(!communicator_of(comm).is_revoked || communicator_of(comm).graphs.use_count() == 1,
          "an abort after a revoke frees what a graph is using");
  communicator_of(comm).close();
  ++state().counts.aborts;
  for (int naps = 0; nccl_is_pending() || communicator_of(comm).graphs.use_count() > 1; ++naps) {
    if (!require(naps < 10'000 || a_kernel_ignores_its_abort(),
                 "an abort hangs behind a graph, a barrier or a communicator that lives on")) {
      break;
    }
    nap();
  }
  return ncclSuccess;
}

ncclResult_t ncclMemAlloc(void** memory, size_t bytes) {
  return nccl_call(__func__, [&] {
    *memory = allocate(bytes, Kind::nccl);
    return *memory != nullptr ? ncclSuccess : ncclUnhandledCudaError;
  });
}

ncclResult_t ncclMemFree(void* memory) {
  return nccl_call(__func__, [&] {
    release(memory, Kind::nccl);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** handle) {
  return nccl_call(__func__, [&] {
    communicator_of(comm).check_ready("ncclCommRegister");
    *handle = &add_registration(communicator_of(comm), buffer, bytes, /*is_window=*/false);
    return ncclSuccess;
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* handle) {
  return nccl_call(__func__, [&] { return remove_registration(communicator_of(comm), handle); });
}

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes,
                                    ncclWindow_t* window, int flags) {
  return nccl_call(__func__, [&] {
    Communicator& communicator = communicator_of(comm);
    communicator.check_ready("ncclCommWindowRegister");
    require(simulated_nccl() >= NCCL_VERSION(2, 27, 0), "this NCCL has no windows");
    Meeting meeting =
        communicator.with_all(fmt::format("a window of {} bytes, flags {}, beside {}", bytes, flags,
                                          communicator.registrations.size()));
    meeting.finish = [=, &communicator](auto& /*data*/) {
      // From 2.29 on, ranks that cannot reach each other's memory get no window, and no error.
      const bool is_refused =
          simulated_nccl() >= NCCL_VERSION(2, 29, 0) && std::getenv("NCCL_HOSTID") != nullptr;
      *window = is_refused ? nullptr
                           : reinterpret_cast<ncclWindow_t>(&add_registration(
                                 communicator, buffer, bytes, /*is_window=*/true));
    };
    // From 2.28 on, this call drops the ncclInProgress of its own group.
    return meet(communicator, meeting,
                /*claims_success=*/simulated_nccl() >= NCCL_VERSION(2, 28, 0));
  });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return nccl_call(__func__, [&] { return remove_registration(communicator_of(comm), window); });
}
#endif
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,misc-misplaced-const)
