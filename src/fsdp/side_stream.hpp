#pragma once

#include <memory>
#include <string>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// Bytes for one whole unit, and the end of the last collective on them.
struct Slot {
  [[nodiscard]] View at(std::size_t offset, std::size_t count, DType dtype) const {
    const View bytes = memory->view().slice(offset, count * size_of(dtype));
    return {bytes.data(), count, dtype, bytes.device()};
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
  SideStream(const Shards& shards, const std::string& name)
      : caller_(shards.caller),
        before_(shards.device.make_event()),
        stream_(shards.device.make_stream(name, Priority::high)) {
    // Two waits and a call for each bucket, and as many again for a unit's second use.
    stream_->reserve(6 * (shards.plan.buckets.size() + 1));
  }

  void launch(Communicator& group, const Call& call, std::string_view subject, DeviceStream& after,
              Slot& slot) {
    after.record(*before_);
    stream_->wait(*before_);
    group.submit(call, {.subject = subject, .caller = caller_}, stream_.get());
    stream_->record(*slot.done);
    slot.busy = true;
  }

  [[nodiscard]] DeviceStream& stream() const { return *stream_; }

 private:
  const Caller& caller_;
  std::shared_ptr<DeviceEvent> before_;
  std::shared_ptr<DeviceStream> stream_;
};

}  // namespace meshard::detail
