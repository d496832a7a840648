#pragma once

#include <array>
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
  [[nodiscard]] bool connected() const { return connected_; }
  void close(Device device, bool together) noexcept;

  [[nodiscard]] const Members& members() const { return members_; }
  [[nodiscard]] Runtime& runtime() const { return runtime_; }

  /// The error that has left the ranks out of step, if any.
  [[nodiscard]] const Error* failure() const;

  /// Both throw once the group has failed or the context has ended. Allocating needs the
  /// runtime's set-up turn.
  SetupChannel& setup();
  Transport& transport(Device device);

  /// Collective, at the context's end. NCCL compares nothing, so this says whether the members
  /// made the same calls on their GPUs. If not, the group has failed.
  void compare_gpu_calls();

  /// The front door: every collective is checked, numbered and logged here, then launched.
  /// Without a stream, it is done on return.
  void submit(Call call, DeviceStream* stream);

 private:
  /// A group's calls on one device.
  struct Lane {
    std::unique_ptr<Transport> transport;
    std::uint64_t calls = 0;
  };

  Lane& lane(Device device) { return lanes_[static_cast<std::size_t>(device)]; }
  void check_usable() const;
  void check_places(const Call& call, const DeviceStream& stream) const;

  Runtime& runtime_;
  Members members_;
  SetupChannel setup_;
  std::array<Lane, 2> lanes_;
  std::uint64_t gpu_history_ = 0;  ///< A hash of all calls on the GPU.
  std::optional<Error> gpu_mismatch_;
  bool connected_ = false;
};

}  // namespace meshard::detail
