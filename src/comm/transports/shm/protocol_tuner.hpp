#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <limits>

#include "core/deadline.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

/// Learns the fastest way for a kind of call to pass a large buffer to its neighbours.
/// That depends on the CPU, on where the ranks run and on the size, by a factor of two either way.
/// So it tries each twice for each class of sizes, keeps the fastest, and now and then tries the
/// others again. A way counts with the best of its last few times: one late peer does not spoil
/// that, and yet it follows ranks that are moved to other cores.
class ProtocolTuner {
 public:
  enum class Protocol : std::uint8_t {
    staged,
    /// Staged past the cache. Between cores that share none, writing to memory is faster than
    /// taking each line of a slot back from its last reader.
    streamed,
    exposed,  ///< For private memory, that is one copy by the kernel.
  };

 private:
  struct Times {
    static constexpr float kNever = std::numeric_limits<float>::max();

    unsigned count = 0;
    std::array<float, 3> per_byte = {kNever, kNever, kNever};  ///< A ring, in seconds.

    [[nodiscard]] float best() const { return std::ranges::min(per_byte); }
  };

 public:
  /// One call's choice. A default-made one stages, and teaches nothing.
  class Sample {
   public:
    Sample() = default;

    [[nodiscard]] Protocol protocol() const { return protocol_; }

    /// How to write to slots.
    [[nodiscard]] kernels::host::Stores stores() const {
      return protocol_ == Protocol::streamed ? kernels::host::Stores::streaming
                                             : kernels::host::Stores::cached;
    }

    /// Around the wait for the peers' arrival, which says nothing about the way.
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
      // It has to win clearly, since its readers and the node's memory pay a part of its cost.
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

    /// Tries follow from the count of calls alone, so that all members make the same one at once.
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
