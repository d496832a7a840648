#pragma once

#include <mpi.h>

#include <string_view>

#include "comm/mpi/check.hpp"
#include "core/deadline.hpp"
#include "device/host/engine.hpp"

namespace meshard::detail {

/// MPI_Wait with a deadline, during which all streams advance.
class Waiter {
 public:
  Waiter(Engine& engine, Seconds limit) : engine_(&engine), limit_(limit) {}

  /// `what` says what the ranks are meeting for, as in "making a mesh".
  void wait(MPI_Request& request, std::string_view what) const {
    Deadline deadline(limit_);
    Engine::Visit visit(*engine_);
    visit.wait([&] {
      if (test(request)) return Progress::done;
      if (deadline.expired()) {
        fail(ErrorCode::timeout,
             "{}: not all ranks arrived within {} s; all must make this call, and "
             "MESHARD_TIMEOUT sets the limit",
             what, limit_.count());
      }
      return Progress::blocked;
    });
  }

 private:
  Engine* engine_;
  Seconds limit_;
};

}  // namespace meshard::detail
