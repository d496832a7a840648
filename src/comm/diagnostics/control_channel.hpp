#pragma once

#include <mpi.h>

#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "comm/bootstrap/endpoint.hpp"

namespace meshard::detail {

/// Whom a rank of `size` tells news that all should hear: everyone if they are few, and else those
/// at distances 1, 2, 4, ... on both sides, which leaves many ways around ranks that do not listen.
std::vector<int> gossip_partners(int rank, int size);

/// Letters of any length between ranks. No call waits for another rank, which may be stopped.
/// One thread at a time.
class ControlChannel {
 public:
  using Message = std::shared_ptr<const std::string>;

  void open(std::shared_ptr<Endpoint> endpoint, int tag) {
    endpoint_ = std::move(endpoint);
    tag_ = tag;
  }
  [[nodiscard]] bool is_open() const { return endpoint_ != nullptr; }

  /// Leaves the unfinished messages to the endpoint.
  void close() noexcept;

  void send(int rank, Message message);

  /// Those that have arrived in full. A short one may overtake a long one.
  std::vector<std::string> receive();

  /// Whether a letter to that rank, or to any, has not been picked up. `receive` finds out.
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
