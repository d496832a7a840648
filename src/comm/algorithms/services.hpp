#pragma once

#include <memory>

#include "comm/bootstrap/bootstrap.hpp"
#include "comm/bootstrap/group_channel.hpp"
#include "comm/descriptors/members.hpp"
#include "comm/diagnostics/setup_wait.hpp"
#include "core/log.hpp"
#include "meshard/context_options.hpp"

// What the API layer gives a backend to work with. All of it outlives the backend.

namespace meshard::detail {

/// What a backend gets from the context.
struct RankServices {
  const ContextOptions& settings;
  const Topology& topology;
  const Log& log;
  Watchdog& watchdog;
  std::shared_ptr<Engine> engine;
  bool mpi_from_any_thread = false;
};

/// What a backend gets from its group.
struct GroupServices {
  const Members& members;
  const std::shared_ptr<GroupChannel>& channel;
  Bootstrap& bootstrap;
  const SetupWaits& waits;
  /// The GroupConnection. Locking it keeps the backend and the members above alive.
  std::weak_ptr<void> owner;
};

}  // namespace meshard::detail
