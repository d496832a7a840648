#pragma once

#include <memory>

#include "comm/members.hpp"
#include "comm/mpi/setup_channel.hpp"
#include "comm/transport.hpp"

namespace meshard::detail {

class Runtime;

/// A group behind its public handle. The runtime owns it, so that no destructor of a handle has
/// to communicate.
class GroupState {
 public:
  /// The ranks of `comm` are the members in order.
  GroupState(Runtime& runtime, Members members, MPI_Comm comm);

  /// Collective. Apart from the constructor, because MPI may still write to a group that failed
  /// to connect.
  void connect();
  [[nodiscard]] bool connected() const { return transport_ != nullptr; }
  void close() noexcept;

  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] Runtime& runtime() const { return runtime_; }

  /// The error that has left the ranks out of step, if any.
  [[nodiscard]] const Error* failure() const;

  /// Both throw once the group has failed or the context has ended. Allocating needs the
  /// runtime's set-up turn.
  SetupChannel& setup();
  Transport& transport();

  /// The front door: every collective is checked, numbered and logged here, then launched.
  void submit(Call call, DeviceStream& stream);

 private:
  void check_usable() const;

  Runtime& runtime_;
  Members members_;
  SetupChannel setup_;
  std::unique_ptr<Transport> transport_;
  std::uint64_t calls_ = 0;
};

}  // namespace meshard::detail
