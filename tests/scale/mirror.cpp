#include "scale/mirror.hpp"

#include <atomic>
#include <cstring>
#include <deque>
#include <map>
#include <span>
#include <string>
#include <utility>

namespace meshard::test {
namespace {

struct Mailbox {
  std::deque<std::string> messages;
  std::deque<std::span<char>> receives;

  void match() {
    for (; !messages.empty() && !receives.empty(); messages.pop_front(), receives.pop_front())
      messages.front().copy(receives.front().data(), receives.front().size());
  }
};

struct State {
  MPI_Comm comm = MPI_COMM_NULL;
  int size = 0;
  int rank = 0;
  std::map<std::pair<int, int>, Mailbox> by_rank_and_tag{};
  std::map<int, std::vector<Mirror::Sent>> sent{};

  Mailbox& mailbox(int tag) { return by_rank_and_tag[{rank, tag}]; }
};

State& state() {
  static State only;
  return only;
}

std::atomic<std::size_t>& real_messages() {
  static std::atomic<std::size_t> count = 0;
  return count;
}

// meshard sends only MPI_BYTE, so a count is a size. Requests are complete at once.
int send(decltype(PMPI_Isend) real, const void* data, int count, MPI_Datatype type, int to, int tag,
         MPI_Comm comm, MPI_Request* request) {
  if (comm != state().comm) {
    ++real_messages();
    return real(data, count, type, to, tag, comm, request);
  }
  state().sent[state().rank].push_back({to, static_cast<std::size_t>(count)});
  state().mailbox(tag).messages.emplace_back(static_cast<const char*>(data), count);
  state().mailbox(tag).match();
  *request = MPI_REQUEST_NULL;
  return MPI_SUCCESS;
}

}  // namespace

Mirror::Mirror(int size) {
  MPI_Comm_dup(MPI_COMM_SELF, &comm_);
  state() = {.comm = comm_, .size = size};
}

Mirror::~Mirror() {
  state() = {};
  MPI_Comm_free(&comm_);
}

void Mirror::act_as(int rank) { state().rank = rank; }

std::vector<Mirror::Sent> Mirror::take_sent(int rank) {
  std::erase_if(state().by_rank_and_tag, [&](const auto& box) { return box.first.first == rank; });
  return std::exchange(state().sent[rank], {});
}

std::size_t real_messages_sent() { return real_messages(); }

}  // namespace meshard::test

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): each MPI has its own names.
using meshard::test::state;

int MPI_Comm_rank(MPI_Comm comm, int* rank) {
  if (comm != state().comm) return PMPI_Comm_rank(comm, rank);
  *rank = state().rank;
  return MPI_SUCCESS;
}

int MPI_Comm_size(MPI_Comm comm, int* size) {
  if (comm != state().comm) return PMPI_Comm_size(comm, size);
  *size = state().size;
  return MPI_SUCCESS;
}

int MPI_Isend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
              MPI_Request* request) {
  return meshard::test::send(PMPI_Isend, data, count, type, to, tag, comm, request);
}

int MPI_Issend(const void* data, int count, MPI_Datatype type, int to, int tag, MPI_Comm comm,
               MPI_Request* request) {
  return meshard::test::send(PMPI_Issend, data, count, type, to, tag, comm, request);
}

int MPI_Irecv(void* room, int count, MPI_Datatype type, int from, int tag, MPI_Comm comm,
              MPI_Request* request) {
  if (comm != state().comm) return PMPI_Irecv(room, count, type, from, tag, comm, request);
  state().mailbox(tag).receives.emplace_back(static_cast<char*>(room), count);
  state().mailbox(tag).match();
  *request = MPI_REQUEST_NULL;
  return MPI_SUCCESS;
}

int MPI_Iprobe(int from, int tag, MPI_Comm comm, int* found, MPI_Status* status) {
  if (comm != state().comm) return PMPI_Iprobe(from, tag, comm, found, status);
  const auto& messages = state().mailbox(tag).messages;
  *found = messages.empty() ? 0 : 1;
  if (messages.empty()) return MPI_SUCCESS;
  status->MPI_SOURCE = from;
  status->MPI_TAG = tag;
  return MPI_Status_set_elements(status, MPI_BYTE, static_cast<int>(messages.front().size()));
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
