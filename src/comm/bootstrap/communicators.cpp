#include "comm/bootstrap/communicators.hpp"

#include <numeric>

#include "core/text.hpp"

namespace meshard::detail {
namespace {

// A latecomer passes one barrier on the messages of ranks that have since given up. The second
// shows that they are still there.
constexpr int kGuardPasses = 2;

// MPI promises tags up to 32767. Tag 0 is left to MPI_Comm_create_group.
constexpr int kHighestTag = 32767;

/// A barrier by dissemination, for ranks that have no communicator of their own yet.
void meet(MPI_Comm parent, const Members& members, int tag, const Waiter& waiter) {
  const Waiter::Step step(waiter, "making a group");
  const int size = members.size();
  for (int distance = 1; distance < size; distance *= 2) {
    const int to = members.ranks[(members.self + distance) % size];
    const int from = members.ranks[(members.self + size - distance) % size];
    MPI_Request sent = MPI_REQUEST_NULL;
    MPI_Request received = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(nullptr, 0, MPI_BYTE, from, tag, parent, &received), "MPI_Irecv");
    check_mpi(MPI_Isend(nullptr, 0, MPI_BYTE, to, tag, parent, &sent), "MPI_Isend");
    step.wait(received);
    step.wait(sent);
  }
}

/// The attribute that marks a communicator on which one of our barriers is still open.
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

void guard(MPI_Comm comm, const Waiter& waiter, std::string_view what) {
  for (int pass = 0; pass < kGuardPasses; ++pass) {
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Ibarrier(comm, &request), "MPI_Ibarrier");
    waiter.wait(request, what);
  }
}

MPI_Comm duplicate(MPI_Comm comm, const Waiter& waiter) {
  void* unused = nullptr;
  int abandoned = 0;
  MPI_Comm_get_attr(comm, abandoned_key(), static_cast<void*>(&unused), &abandoned);
  if (abandoned != 0) {
    fail(ErrorCode::timeout,
         "making a context has timed out on this communicator before, which left its ranks out of "
         "step; end the job, and raise MESHARD_TIMEOUT");
  }
  try {
    guard(comm, waiter, "making a context");
  } catch (const Error&) {
    MPI_Comm_set_attr(comm, abandoned_key(), nullptr);
    throw;
  }
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(comm, &copy), "MPI_Comm_dup");
  return copy;
}

MPI_Comm make_communicator(MPI_Comm parent, const Members& members, std::string_view key,
                           const Waiter& waiter) {
  const int tag = 1 + static_cast<int>(fingerprint(key) % kHighestTag);
  for (int pass = 0; pass < kGuardPasses; ++pass) meet(parent, members, tag, waiter);

  MPI_Group everyone = MPI_GROUP_NULL;
  MPI_Group chosen = MPI_GROUP_NULL;
  MPI_Comm comm = MPI_COMM_NULL;
  check_mpi(MPI_Comm_group(parent, &everyone), "MPI_Comm_group");
  check_mpi(MPI_Group_incl(everyone, members.size(), members.ranks.data(), &chosen),
            "MPI_Group_incl");
  check_mpi(MPI_Comm_create_group(parent, chosen, 0, &comm), "MPI_Comm_create_group");
  MPI_Group_free(&chosen);
  MPI_Group_free(&everyone);
  return comm;
}

MPI_Comm split_by_node(MPI_Comm comm, const Members& members) {
  MPI_Comm node = MPI_COMM_NULL;
  check_mpi(MPI_Comm_split(comm, members.node_of[members.self], members.self, &node),
            "MPI_Comm_split");
  return node;
}

}  // namespace meshard::detail
