#include "comm/bootstrap/communicators.hpp"

#include <numeric>

#include "comm/bootstrap/mpi_calls.hpp"

namespace meshard::detail {
namespace {

// A late rank can pass one barrier on the messages of ranks that have since timed out. A second
// barrier proves that those ranks are still there.
constexpr int kGuardPasses = 2;

/// The attribute that marks a communicator on which an MPI_Ibarrier was given up. MPI cannot cancel
/// a collective, so the barrier stays pending.
int abandoned_key() {
  static const int key = [] {
    int made = MPI_KEYVAL_INVALID;
    check_mpi(
        MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, MPI_COMM_NULL_DELETE_FN, &made, nullptr),
        "MPI_Comm_create_keyval");
    return made;
  }();
  return key;
}

}  // namespace

void check_usable(MPI_Comm comm) {
  if (!mpi_started()) {
    fail(ErrorCode::misuse,
         "MPI is not running; call MPI_Init first, or let Context(argc, argv) start it");
  }
  if (mpi_ended()) fail(ErrorCode::misuse, "MPI was finalized, and cannot be started again");
  if (comm == MPI_COMM_NULL) refuse("a context cannot be made from MPI_COMM_NULL");
  int is_inter = 0;
  check_mpi(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0) {
    refuse("a context cannot be made from an intercommunicator; use MPI_Intercomm_merge first");
  }
}

std::vector<int> all_ranks(MPI_Comm comm) {
  std::vector<int> ranks(ranks_in(comm));
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

int highest_tag() {
  int* highest = nullptr;
  int found = 0;
  MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_TAG_UB, static_cast<void*>(&highest), &found);
  // The MPI standard guarantees 32767.
  return found != 0 ? *highest : 32767;
}

MPI_Comm duplicate(MPI_Comm comm, const WaitPolicy& waits) {
  void* unused = nullptr;
  int abandoned = 0;
  MPI_Comm_get_attr(comm, abandoned_key(), static_cast<void*>(&unused), &abandoned);
  if (abandoned != 0) {
    fail(ErrorCode::timeout,
         "making a context has timed out on this communicator before, which left its ranks out of "
         "step; end the job, and raise MESHARD_TIMEOUT");
  }
  try {
    for (int pass = 0; pass < kGuardPasses; ++pass) {
      MPI_Request request = MPI_REQUEST_NULL;
      check_mpi(MPI_Ibarrier(comm, &request), "MPI_Ibarrier");
      waits.wait_until("making a context", [&] { return test(request); }, kNobody);
    }
  } catch (const Error&) {
    MPI_Comm_set_attr(comm, abandoned_key(), nullptr);
    throw;
  }
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(comm, &copy), "MPI_Comm_dup");
  check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return copy;
}

MPI_Comm make_communicator(MPI_Comm parent, const std::vector<int>& ranks) {
  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group chosen = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  check_mpi(MPI_Comm_group(parent, &everyone), "MPI_Comm_group");
  check_mpi(MPI_Group_incl(everyone, static_cast<int>(ranks.size()), ranks.data(), &chosen),
            "MPI_Group_incl");
  check_mpi(MPI_Comm_create_group(parent, chosen, 0, &comm), "MPI_Comm_create_group");
  MPI_Group_free(&chosen);
  MPI_Group_free(&everyone);
  return comm;
}

}  // namespace meshard::detail
