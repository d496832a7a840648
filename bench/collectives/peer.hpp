#pragma once

#include <memory>
#include <string>

#include "job.hpp"

namespace meshard::bench {

/// Another library's collectives. The views of a call have one dtype, and may be in place.
class Peer {
 public:
  Peer() = default;
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  virtual ~Peer() = default;

  [[nodiscard]] virtual std::string version() const = 0;

  /// Says whether it can do the job. Does what need not be timed.
  virtual bool prepare(const Job& job) = 0;

  [[nodiscard]] virtual bool adds_sixteen_bits() const = 0;

  /// An average is a sum here.
  virtual void run(const Job& job, ConstView input, View output) = 0;

  /// Casts and divides with meshard's kernels. The views are the same or apart.
  virtual void convert(ConstView input, View output, int divisor) = 0;

  /// Collective. Registers memory from Group::allocate as meshard registers its symmetric buffers,
  /// for as long as the result lives.
  virtual std::shared_ptr<void> register_buffer(View /*buffer*/) { return nullptr; }
};

/// Memory for the peer. On GPUs, a symmetric buffer comes from ncclMemAlloc and is registered with
/// the peer's communicator, which is collective.
class PeerBuffer {
 public:
  PeerBuffer(const Context& context, Peer& peer, std::size_t count, DType dtype, bool symmetric);

  [[nodiscard]] View view() const { return memory_; }

 private:
  Buffer memory_;
  std::shared_ptr<void> registration_;
};

std::unique_ptr<Peer> make_mpi_peer();
/// It enqueues all its work on the stream.
std::unique_ptr<Peer> make_nccl_peer(const Context& context, const Stream& stream);

/// A job as a careful user of the peer would write it: with casts before and after where the peer
/// needs them, in scratch memory that is kept and, like meshard's staging memory, registered.
class PeerJob {
 public:
  PeerJob(const Context& context, Peer& peer, const Job& job);

  void run(ConstView input, View output) const;

 private:
  Peer& peer_;
  const Job& job_;
  DType dtype_;  ///< The peer's.
  PeerBuffer input_;
  PeerBuffer output_;
};

}  // namespace meshard::bench
