#pragma once

#include <memory>
#include <string>

#include "fsdp/shards.hpp"

namespace meshard::detail {

/// A buffer for one whole unit, and the end of the last collective on it.
struct Slot {
  std::shared_ptr<Allocation> memory;
  std::shared_ptr<DeviceEvent> done;
  /// Whether compute has yet to wait for `done`.
  bool busy = false;
};

/// A stream of collectives beside compute. All ordering between the two is here: a collective
/// starts after the compute enqueued before it, and compute claims a slot before it uses it.
class SideStream {
 public:
  SideStream(Shards& shards, const std::string& name, std::size_t slots)
      : shards_(shards),
        computed_(shards.device.make_event()),
        stream_(shards.device.make_stream(name, Priority::high)) {
    // A wait and a call for each slot, and as many again for prefetches that were not needed.
    stream_->reserve(4 * (slots + 1));
  }

  void launch(Call&& call, Slot& slot) {
    shards_.compute.record(*computed_);
    stream_->wait(*computed_);
    shards_.group.submit(std::move(call), stream_.get());
    stream_->record(*slot.done);
    slot.busy = true;
  }

  void claim(Slot& slot) {
    if (slot.busy) shards_.compute.wait(*slot.done);
    slot.busy = false;
  }

 private:
  Shards& shards_;
  std::shared_ptr<DeviceEvent> computed_;
  std::shared_ptr<DeviceStream> stream_;
};

}  // namespace meshard::detail
