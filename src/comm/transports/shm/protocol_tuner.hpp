#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/deadline.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// Learns the fastest protocol by which one kind of call passes a large buffer to the other ranks
/// of its node. That depends on the CPU, on where the ranks run and on the size, by a factor of two
/// either way. One thread at a time may use it.
///
/// For each class of sizes, the tuner tries each protocol twice and then uses the fastest, but
/// every 32nd call tries one of the protocols in turn. A protocol is rated by the best of its last
/// three times. So one late peer does not spoil the rating, and the rating still adapts when ranks
/// move to other cores.
class ProtocolTuner {
 public:
  enum class Protocol : std::uint8_t {
    staged,  ///< Copied through a slot in shared memory.
    /// Staged with non-temporal stores. Between cores that share no cache, writing to memory is
    /// faster than taking each line of a slot back from its last reader.
    streamed,
    exposed,  ///< Zero-copy. For private memory, the peer copies with process_vm_readv.
  };

 private:
  struct Times {
    static constexpr float kNever = std::numeric_limits<float>::max();

    unsigned count = 0;
    std::array<float, 3> per_byte = {kNever, kNever, kNever};  ///< The last times, in seconds.

    [[nodiscard]] float best() const { return std::ranges::min(per_byte); }
  };

 public:
  /// The protocol of one call, and the timer that measures it. A default-constructed sample selects
  /// `staged`, and measures nothing.
  class Sample {
   public:
    Sample() = default;

    [[nodiscard]] Protocol protocol() const { return protocol_; }

    /// How to write to slots.
    [[nodiscard]] kernels::host::Stores stores() const {
      return protocol_ == Protocol::streamed ? kernels::host::Stores::streaming
                                             : kernels::host::Stores::cached;
    }

    /// Call these around the wait for the peers to arrive, which says nothing about the protocol.
    void pause() {
      if (times_ != nullptr) taken_ += Clock::now() - start_;
    }
    void resume() {
      if (times_ != nullptr) start_ = Clock::now();
    }

    void finish() const {
      if (times_ != nullptr) finish(taken_ + (Clock::now() - start_));
    }
    void finish(Seconds taken) const {
      // Streaming must win by a margin, because its readers and the node's memory bear a part of
      // its cost that this timer does not see.
      if (protocol_ == Protocol::streamed) taken *= 1.25;
      times_->per_byte[times_->count++ % times_->per_byte.size()] =
          static_cast<float>(taken.count() / static_cast<double>(bytes_));
    }

   private:
    friend class ProtocolTuner;

    Times* times_ = nullptr;
    Clock::time_point start_;
    Clock::duration taken_{};
    std::size_t bytes_ = 0;
    Protocol protocol_ = Protocol::staged;
  };

  Sample start(std::size_t bytes, bool may_zero_copy) {
    Record& record = records_[std::bit_width(bytes) / 2];
    const std::size_t protocol = record.choose(may_zero_copy ? 3 : 2);
    Sample sample;
    sample.protocol_ = static_cast<Protocol>(protocol);
    sample.times_ = &record.by_protocol[protocol];
    sample.bytes_ = bytes;
    sample.resume();
    return sample;
  }

 private:
  static constexpr unsigned kRetryEvery = 32;

  struct Record {
    unsigned calls = 0;
    std::array<Times, 3> by_protocol;

    /// Which calls try a protocol depends only on the count of calls, so that all members try the
    /// same protocol in the same call.
    std::size_t choose(unsigned protocols) {
      const unsigned call = calls++;
      if (call < 2 * protocols) return call % protocols;
      if (call % kRetryEvery == 0) return call / kRetryEvery % protocols;
      return std::ranges::min_element(by_protocol.begin(), by_protocol.begin() + protocols, {},
                                      &Times::best) -
             by_protocol.begin();
    }
  };

  std::array<Record, 33> records_;
};

}  // namespace meshard::detail
