#include "comm/transports/descriptor_passing.hpp"

#include <fmt/core.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <random>
#include <system_error>

namespace meshard::detail {
namespace {

/// The `msghdr` of a secret and a number, with one descriptor.
struct Datagram {
  Datagram() {
    header.msg_iov = &data;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = control.size();
  }
  Datagram(const Datagram&) = delete;
  Datagram& operator=(const Datagram&) = delete;
  ~Datagram() = default;

  struct {
    std::uint64_t secret = 0;
    std::uint64_t number = 0;
  } words;
  iovec data{&words, sizeof(words)};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

std::uint64_t random_number() {
  std::random_device device;
  return (std::uint64_t{device()} << 32) | device();
}

/// An address in the abstract namespace, which disappears with its socket.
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

}  // namespace

void check_system_call(bool succeeded, const char* name) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), name);
}

FileDescriptor::~FileDescriptor() {
  if (number_ >= 0) close(number_);
}

DescriptorInbox::DescriptorInbox()
    : address_{random_number(), random_number()}, socket_(open_socket()) {
  const sockaddr_un own = socket_address(address_.name);
  check_system_call(bind(socket_.get(), reinterpret_cast<const sockaddr*>(&own), sizeof(own)) == 0,
                    "bind");
}

void DescriptorInbox::send(Address to, const FileDescriptor& descriptor, std::uint64_t number) {
  sockaddr_un address = socket_address(to.name);
  Datagram datagram;
  datagram.words = {to.secret, number};
  datagram.header.msg_name = &address;
  datagram.header.msg_namelen = sizeof(address);
  cmsghdr* const rights = CMSG_FIRSTHDR(&datagram.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int passed = descriptor.get();
  std::memcpy(CMSG_DATA(rights), &passed, sizeof(passed));
  // A new socket for each message, because one socket's send buffer holds only a few hundred
  // unread messages.
  check_system_call(sendmsg(open_socket().get(), &datagram.header, 0) >= 0,
                    "passing a descriptor to another rank with sendmsg");
}

DescriptorInbox::Message DescriptorInbox::receive() const {
  for (;;) {
    Datagram datagram;
    check_system_call(recvmsg(socket_.get(), &datagram.header, MSG_CMSG_CLOEXEC) >= 0,
                      "receiving a descriptor from another rank");
    int passed = -1;
    const cmsghdr* const rights = CMSG_FIRSTHDR(&datagram.header);
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS)
      std::memcpy(&passed, CMSG_DATA(rights), sizeof(passed));
    FileDescriptor received(passed);
    if (datagram.words.secret != address_.secret) continue;
    // The kernel drops the descriptor if the receiver is at its limit of open files.
    if (!received) throw std::system_error(EMFILE, std::generic_category(), "recvmsg");
    return {std::move(received), datagram.words.number};
  }
}

}  // namespace meshard::detail
