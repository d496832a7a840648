#pragma once

#include <memory>
#include <string>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Bytes for one whole unit, and the end of the last collective on them.
struct Slot {
  [[nodiscard]] View at(std::size_t offset, std::size_t count, DType dtype) const {
    return typed_view(*memory, offset, count, dtype);
  }

  /// Makes compute wait for the last collective.
  void claim(DeviceStream& compute) {
    if (busy) compute.wait(*done);
    busy = false;
  }

  std::shared_ptr<Allocation> memory;
  std::shared_ptr<DeviceEvent> done;
  /// Whether compute has yet to wait for `done`.
  bool busy = false;
};

/// A stream of collectives beside compute. A collective starts after the work that it follows, and
/// compute claims a slot before it uses it.
class SideStream {
 public:
  SideStream(const Shards& shards, const std::string& name, std::size_t tasks_per_bucket = 3)
      : caller_(shards.caller),
        before_(shards.device.make_event()),
        stream_(shards.device.make_stream(name, Priority::high)) {
    // Twice, for a unit's second use.
    stream_->reserve(2 * tasks_per_bucket * (shards.plan.buckets.size() + 1));
  }

  /// What is enqueued next starts after the work that is now on `other`.
  void follow(DeviceStream& other) {
    other.record(*before_);
    stream_->wait(*before_);
  }

  void submit(Communicator& group, const Call& call, std::string_view subject,
              const UnevenCounts& counts = {}) {
    group.submit(call, {.subject = subject, .caller = caller_}, stream_.get(), counts);
  }

  /// The work so far is the last on the slot.
  void mark(Slot& slot) {
    stream_->record(*slot.done);
    slot.busy = true;
  }

  void launch(Communicator& group, const Call& call, std::string_view subject, DeviceStream& after,
              Slot& slot) {
    follow(after);
    submit(group, call, subject);
    mark(slot);
  }

  [[nodiscard]] DeviceStream& stream() const { return *stream_; }

 private:
  const Caller& caller_;
  std::shared_ptr<DeviceEvent> before_;
  std::shared_ptr<DeviceStream> stream_;
};

}  // namespace meshard::detail
