#include "comm/transports/shm/node_file.hpp"

#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <random>
#include <system_error>

#include "core/machine.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kSharingMemory = "sharing memory";

/// What the node's first rank sends with the descriptor.
struct FileOffer {
  /// A random number that the receiver chose. Any process on the machine can send to the receiver's
  /// socket, but only the context's ranks know this number.
  std::uint64_t secret = 0;
  std::uint64_t bytes_per_rank = 0;
};

/// The `msghdr` of one FileOffer with one descriptor.
struct OfferMessage {
  OfferMessage() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  OfferMessage(const OfferMessage&) = delete;
  OfferMessage& operator=(const OfferMessage&) = delete;
  ~OfferMessage() = default;

  FileOffer offer;
  iovec data{&offer, sizeof(offer)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

void check_system_call(bool succeeded, const char* name) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), name);
}

std::uint64_t random_number() {
  std::random_device device;
  return (std::uint64_t{device()} << 32) | device();
}

/// An address in the abstract namespace, which disappears with its socket and leaves no file
/// behind.
sockaddr_un socket_address(std::uint64_t name) {
  sockaddr_un address{};
  address.sun_family = AF_UNIX;
  fmt::format("meshard-{:016x}", name).copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

FileDescriptor open_socket() {
  FileDescriptor made(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  check_system_call(static_cast<bool>(made), "socket");
  return made;
}

void make_file(NodeFile& file, int ranks) {
  // SharedHeap's arenas double in size, so this leaves room for a buffer as large as the machine's
  // memory.
  std::uint64_t bytes = 4 * std::bit_ceil(physical_memory());
  // A file beyond `ulimit -f` would end the process with SIGXFSZ.
  if (rlimit limit{}; getrlimit(RLIMIT_FSIZE, &limit) == 0)
    bytes = std::min<std::uint64_t>(bytes, std::bit_floor(limit.rlim_cur / ranks));
  FileDescriptor made(memfd_create("meshard", MFD_CLOEXEC));
  check_system_call(static_cast<bool>(made), "memfd_create");
  check_system_call(ftruncate(made.get(), static_cast<off_t>(bytes * ranks)) == 0, "ftruncate");
  file.descriptor = std::move(made);
  file.bytes_per_rank = bytes;
}

void send_file(const NodeFile& file, std::uint64_t name, std::uint64_t secret) {
  sockaddr_un address = socket_address(name);
  OfferMessage message;
  message.offer = {secret, file.bytes_per_rank};
  message.header.msg_name = &address;
  message.header.msg_namelen = sizeof(address);
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int descriptor = file.descriptor.get();
  std::memcpy(CMSG_DATA(rights), &descriptor, sizeof(descriptor));
  // A new socket for each receiver, because one socket's send buffer holds only a few hundred
  // unread messages.
  check_system_call(sendmsg(open_socket().get(), &message.header, 0) >= 0,
                    "passing a descriptor to another rank with sendmsg");
}

void receive_file(NodeFile& file, const FileDescriptor& inbox, std::uint64_t secret) {
  for (;;) {
    OfferMessage message;
    check_system_call(recvmsg(inbox.get(), &message.header, MSG_CMSG_CLOEXEC) >= 0,
                      "receiving a descriptor from the node's first rank");
    int descriptor = -1;
    const cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
      std::memcpy(&descriptor, CMSG_DATA(rights), sizeof(descriptor));
    FileDescriptor received(descriptor);
    if (message.offer.secret != secret) continue;
    // The kernel drops the descriptor if the receiver is at its limit of open files.
    if (!received) throw std::system_error(EMFILE, std::generic_category(), "recvmsg");
    file.descriptor = std::move(received);
    file.bytes_per_rank = message.offer.bytes_per_rank;
    return;
  }
}

}  // namespace

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

NodeFile open_node_file(Bootstrap& everyone, const Topology& topology) {
  NodeFile file;
  const auto attempt = [&](const auto& step) {
    try {
      if (topology.local_size > 1 && file.problem.empty()) step();
    } catch (const std::exception& error) {
      file = {.descriptor = FileDescriptor(), .problem = error.what()};
    }
  };
  const bool is_first = topology.local_rank_of[topology.rank] == 0;
  FileDescriptor inbox;
  std::uint64_t name = 0;
  std::uint64_t secret = 0;
  attempt([&] {
    if (is_first) {
      make_file(file, topology.local_size);
      return;
    }
    secret = random_number();
    const std::uint64_t chosen = random_number();
    const sockaddr_un address = socket_address(chosen);
    inbox = open_socket();
    check_system_call(
        bind(inbox.get(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
        "bind");
    name = chosen;
  });
  const std::vector<std::uint64_t> names = everyone.all_gather(kSharingMemory, name);
  const std::vector<std::uint64_t> secrets = everyone.all_gather(kSharingMemory, secret);
  for (std::size_t rank = 0; is_first && rank < names.size(); ++rank) {
    if (names[rank] != 0 && topology.node_of[rank] == topology.node_of[topology.rank])
      attempt([&] { send_file(file, names[rank], secrets[rank]); });
  }
  everyone.barrier(kSharingMemory);
  if (!is_first) attempt([&] { receive_file(file, inbox, secret); });
  return file;
}

}  // namespace meshard::detail
