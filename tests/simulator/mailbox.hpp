#pragma once

#include <deque>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace meshard::sim {

/// One rank's end of a communicator: messages in order, over a Unix socket of its own. Not MPI,
/// because a GPU works while the application is in MPI, at any thread level.
class Mailbox {
 public:
  Mailbox(std::string id, int rank, int size);
  Mailbox(const Mailbox&) = delete;
  Mailbox& operator=(const Mailbox&) = delete;
  ~Mailbox();

  /// False if the peer has no mailbox, yet or any more.
  [[nodiscard]] bool send(int peer, std::string_view message) const;

  std::optional<std::string> take(int peer);
  [[nodiscard]] bool has_mail();

 private:
  void listen();

  std::string id_;
  int rank_;
  int socket_;
  std::mutex mutex_;
  std::vector<std::deque<std::string>> inbox_;  ///< By peer.
  std::thread listener_;
};

}  // namespace meshard::sim
