#pragma once

#include <mpi.h>

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/endpoint.hpp"

namespace meshard::detail {

/// The ranks to which `rank` forwards a message that all `size` ranks should get. Up to 32 ranks,
/// these are all the others. Beyond that, they are the ranks at distances 1, 2, 4, ... on both
/// sides, which leaves many paths around ranks that do not respond.
std::vector<int> gossip_partners(int rank, int size);

/// Diagnostic messages of any length, on one tag of the endpoint's control communicator. No call
/// waits for another rank, since that rank may be stopped. One thread at a time may use it.
class ControlChannel {
 public:
  using Message = std::shared_ptr<const std::string>;

  void open(std::shared_ptr<Endpoint> endpoint, int tag) {
    endpoint_ = std::move(endpoint);
    tag_ = tag;
  }
  [[nodiscard]] bool is_open() const { return endpoint_ != nullptr; }

  /// Hands the unfinished requests to the endpoint. Makes no MPI call.
  void close() noexcept;

  void send(int rank, Message message);

  /// Returns the messages that have arrived in full. A short one may overtake a long one.
  std::vector<std::string> receive();

  /// Whether a message to `rank`, or to any rank, was still unreceived at the last call of
  /// `receive`, or was sent since.
  [[nodiscard]] bool has_unreceived(std::optional<int> rank = {}) const;

 private:
  struct Outgoing {
    int rank = 0;
    Message message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  struct Incoming {
    std::shared_ptr<std::string> message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  std::shared_ptr<Endpoint> endpoint_;
  int tag_ = 0;
  std::list<Outgoing> outgoing_;
  std::list<Incoming> incoming_;
};

}  // namespace meshard::detail
