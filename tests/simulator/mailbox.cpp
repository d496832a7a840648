#include "simulator/mailbox.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include "simulator/streams.hpp"

namespace meshard::sim {
namespace {

// A datagram starts with its sender's rank, and whether it ends a message.
constexpr std::size_t kHeadBytes = 2;
constexpr std::size_t kPieceBytes = std::size_t{64} * 1024;

/// In the abstract namespace, which leaves no file behind.
sockaddr_un address_of(const std::string& id, int rank) {
  sockaddr_un address{.sun_family = AF_UNIX, .sun_path = {}};
  fmt::format("meshard-simulator-{}-{}", id, rank)
      .copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return address;
}

}  // namespace

Mailbox::Mailbox(std::string id, int rank, int size)
    : id_(std::move(id)),
      rank_(rank),
      socket_(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)),
      inbox_(size) {
  const sockaddr_un address = address_of(id_, rank);
  require(socket_ >= 0 &&
              bind(socket_, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0,
          "rank {} of a communicator is taken, or its id was used before", rank);
  listener_ = std::thread([this] { listen(); });
}

Mailbox::~Mailbox() {
  shutdown(socket_, SHUT_RDWR);
  listener_.join();
  close(socket_);
}

bool Mailbox::send(int peer, std::string_view message) const {
  const sockaddr_un address = address_of(id_, peer);
  for (bool last = false; !last;) {
    last = message.size() <= kPieceBytes;
    std::string piece = {static_cast<char>(rank_), static_cast<char>(last)};
    piece += message.substr(0, kPieceBytes);
    message.remove_prefix(piece.size() - kHeadBytes);
    while (sendto(socket_, piece.data(), piece.size(), MSG_NOSIGNAL,
                  reinterpret_cast<const sockaddr*>(&address), sizeof(address)) < 0) {
      if (errno != EINTR) return false;
    }
  }
  return true;
}

std::optional<std::string> Mailbox::take(int peer) {
  const std::lock_guard lock(mutex_);
  if (inbox_[peer].empty()) return std::nullopt;
  std::string message = std::move(inbox_[peer].front());
  inbox_[peer].pop_front();
  return message;
}

bool Mailbox::has_mail() {
  const std::lock_guard lock(mutex_);
  return std::ranges::any_of(inbox_, [](const auto& messages) { return !messages.empty(); });
}

// It never takes the simulator's lock, under which a peer may be sending.
void Mailbox::listen() {
  const Inside inside;
  std::vector<std::string> unfinished(inbox_.size());
  std::string piece(kHeadBytes + kPieceBytes, '\0');
  for (;;) {
    const ssize_t bytes = recv(socket_, piece.data(), piece.size(), 0);
    if (bytes < 0 && errno == EINTR) continue;
    if (bytes <= 0) return;
    const auto peer = static_cast<unsigned char>(piece[0]);
    unfinished[peer].append(piece, kHeadBytes, bytes - kHeadBytes);
    if (piece[1] == 0) continue;
    {
      const std::lock_guard lock(mutex_);
      inbox_[peer].push_back(std::exchange(unfinished[peer], {}));
    }
    poke();
  }
}

}  // namespace meshard::sim
