#pragma once

#include <mpi.h>

#include <chrono>
#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "meshard/buffer.hpp"
#include "meshard/caller.hpp"
#include "meshard/context_options.hpp"
#include "meshard/counters.hpp"
#include "meshard/custom_op.hpp"
#include "meshard/peer.hpp"
#include "meshard/records.hpp"
#include "meshard/reduction.hpp"
#include "meshard/request.hpp"
#include "meshard/stream.hpp"
#include "meshard/view.hpp"

namespace meshard {

namespace detail {
struct Access;
class Communicator;
}  // namespace detail

struct ReduceOptions {
  Op op = Op::sum;
  Stream stream{};  ///< With a stream the call is enqueued; without, it is done on return.
  SumOrder order = SumOrder::automatic;

  /// Multiplies this rank's input before a sum or average of floats. Each rank may have its own,
  /// but all give one or none does. The products have the dtype that the sum is made in.
  std::optional<double> factor{};
  CustomOp custom{};  ///< Instead of `op`.
};

struct ReduceScatterOptions {
  Op op = Op::sum;
  bool accumulate = false;  ///< Add a sum or average to the output's old value. Not in place.
  Stream stream{};          ///< With a stream the call is enqueued; without, it is done on return.
  SumOrder order = SumOrder::automatic;
  std::optional<double> factor{};  ///< As in ReduceOptions.
  CustomOp custom{};               ///< Instead of `op`.
};

struct AllocateOptions {
  std::optional<Device> device{};  ///< By default the context's.

  /// A promise that lets meshard register GPU memory with NCCL: all ranks ask for one count, and in
  /// each call on the group, either all pass the same slice of this buffer, or none uses it.
  bool symmetric = false;
};

struct GroupOptions {
  /// For errors and logs; the same on all ranks. By default it says how the group was made.
  std::string name{};
  /// By default that of the parent group, or of the context. kNoTimeout turns it off.
  std::optional<std::chrono::duration<double>> timeout{};
};

/// Ranks that communicate together. Comes from a Context, a Mesh or another Group; copies name the
/// same group. It lives while a copy does, or its mesh, or a tensor, model or enqueued call that
/// uses it. Dropping it is local and never waits, and ranks may do so at different times.
///
/// Every rank of the group makes the same collective calls in the same order, whatever their
/// streams, with the same counts, dtypes, device and options, apart from the stream.
/// Input and output may have different float dtypes: the cast happens on the way.
/// They must not overlap, except in the in-place form of each call, which needs one dtype.
/// Roots and peers are ranks of the group. Two threads in one group at once fail it, with `misuse`.
///
/// The views say which device a call runs on. On GPUs, ranks also keep one order among the calls of
/// all their groups, and a call without a stream runs on CUDA's legacy default stream.
///
/// A call that is refused has done nothing; ranks that wait for it give up unless this rank makes
/// another call on the group within two seconds. After a mismatch, a timeout or dropped work, the
/// ranks are out of step, and each collective on the group throws that first error again.
/// A rank that only sends may hear of a mismatch at a later call, or when the context ends. On
/// GPUs, a mismatch is thrown at the latest by the next wait for the call, and before any save.
class MESHARD_API Group {
 public:
  Group() = default;
  explicit operator bool() const noexcept { return state_ != nullptr; }
  friend bool operator==(const Group&, const Group&) = default;

  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] int rank() const;
  [[nodiscard]] int size() const;

  /// The context rank of each member, in group order.
  [[nodiscard]] const std::vector<int>& ranks() const;

  /// Reduces all inputs into every rank's output, with the same bits on each.
  /// In place, input and output are the same view.
  void all_reduce(ConstView input, View output, const ReduceOptions& options = {},
                  Caller caller = Caller::current()) const;

  /// The same into the root's output alone. Other ranks' outputs are untouched and may be empty,
  /// but where the root's is f64 or c128 and the input is not, theirs need that dtype too.
  void reduce(ConstView input, View output, int root, const ReduceOptions& options = {},
              Caller caller = Caller::current()) const;

  /// Reduces slice r of all inputs into rank r's output. The input is size() times as long.
  /// In place, the output is slice rank() of the input.
  void reduce_scatter(ConstView input, View output, const ReduceScatterOptions& options = {},
                      Caller caller = Caller::current()) const;

  /// The same with slices of any lengths, which lie side by side.
  void reduce_scatter_v(ConstRecords input, Records output, Counts counts,
                        const ReduceScatterOptions& options = {},
                        Caller caller = Caller::current()) const;

  /// Reduces the inputs of the ranks 0 to r, from left to right, into rank r's output. It has no
  /// average. In place, input and output are the same view.
  void scan(ConstView input, View output, const ReduceOptions& options = {},
            Caller caller = Caller::current()) const;

  /// The same for the ranks 0 to r - 1. Rank 0 gets the op's identity, such as 0 for a sum; with a
  /// CustomOp its output stays as it is.
  void exclusive_scan(ConstView input, View output, const ReduceOptions& options = {},
                      Caller caller = Caller::current()) const;

  /// Puts rank r's input into slice r of every rank's output, which is size() times as long.
  /// In place, the input is slice rank() of the output.
  void all_gather(ConstView input, View output, const CallOptions& options = {},
                  Caller caller = Caller::current()) const;

  /// The same with slices of any lengths.
  void all_gather_v(ConstRecords input, Records output, Counts counts,
                    const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// The same for ranks that know only their own lengths. It blocks, and returns the counts.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the output has its length too.
  std::vector<std::size_t> all_gather_v(ConstRecords input, const Resizable& output,
                                        Caller caller = Caller::current()) const;

  /// An all_gather into the root's output alone. Other ranks' outputs are ignored.
  void gather(ConstView input, View output, int root, const CallOptions& options = {},
              Caller caller = Caller::current()) const;

  /// The same with slices of any lengths. Other ranks' outputs and counts are ignored.
  void gather_v(ConstRecords input, Records output, Counts counts, int root,
                const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// The same for a root that does not know the lengths. It blocks, and returns the counts to the
  /// root and an empty list to the others.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the output has its length too.
  std::vector<std::size_t> gather_v(ConstRecords input, const Resizable& output, int root,
                                    Caller caller = Caller::current()) const;

  /// Puts the root's input into every rank's output. Other ranks' inputs are ignored.
  /// In place, input and output are the same view.
  void broadcast(ConstView input, View output, int root, const CallOptions& options = {},
                 Caller caller = Caller::current()) const;

  /// Puts slice r of the root's input into rank r's output. Other ranks' inputs are ignored.
  /// In place, the root's output is its slice of the input.
  void scatter(ConstView input, View output, int root, const CallOptions& options = {},
               Caller caller = Caller::current()) const;

  /// The same with slices of any lengths. Other ranks' inputs and counts are ignored.
  void scatter_v(ConstRecords input, Records output, Counts counts, int root,
                 const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// Puts slice s of rank r's input into slice r of rank s's output. It never cuts a record.
  /// In place, input and output are the same view, on all ranks.
  void all_to_all(ConstRecords input, Records output, const CallOptions& options = {},
                  Caller caller = Caller::current()) const;

  /// The same with slices of any lengths, and never in place. Each rank has counts of its own: rank
  /// r's input_counts[s] is rank s's output_counts[r]. An empty slice costs no message.
  void all_to_all_v(ConstRecords input, Records output, Counts input_counts, Counts output_counts,
                    const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// The same for ranks that know only what they send. It blocks, and returns the output's counts.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the output has its length too.
  std::vector<std::size_t> all_to_all_v(ConstRecords input, const Resizable& output,
                                        Counts input_counts,
                                        Caller caller = Caller::current()) const;

  /// Its first step alone: returns what each rank has listed for this one. It blocks. Between
  /// nodes, more than 16 ranks take log2(size()) messages, which hold only the counts that are not
  /// 0.
  [[nodiscard]] std::vector<std::size_t> receive_counts(Counts send_counts,
                                                        Caller caller = Caller::current()) const;

  /// No rank passes it before all have reached it. Without a stream it waits for no GPU.
  void barrier(const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// A message, which involves only its two ranks. Both give one count and dtype. A receive takes
  /// the oldest message that fits its envelope, and a message goes to the oldest such receive.
  /// A send may wait for its recv.
  void send(ConstView input, Envelope to, const CallOptions& options = {},
            Caller caller = Caller::current()) const;
  void recv(View output, Envelope from, const CallOptions& options = {},
            Caller caller = Caller::current()) const;

  // These four are for host memory. All but try_probe block.

  /// Receives a message of any length that fits, and leaves the rest of the output as it is.
  [[nodiscard]] MessageInfo recv_up_to(Records output, Envelope from,
                                       Caller caller = Caller::current()) const;

  /// Receives a message of any length.
  // NOLINTNEXTLINE(modernize-use-nodiscard): the output has its length too.
  MessageInfo recv(const Resizable& output, Envelope from, Caller caller = Caller::current()) const;

  /// Waits for a message that no receive has taken, and leaves it for the next that fits.
  [[nodiscard]] MessageInfo probe(Envelope from, Caller caller = Caller::current()) const;
  [[nodiscard]] std::optional<MessageInfo> try_probe(Envelope from,
                                                     Caller caller = Caller::current()) const;

  /// A send and a recv side by side, so that pairs and rings of ranks cannot deadlock.
  void exchange(ConstView input, Envelope to, View output, Envelope from,
                const CallOptions& options = {}, Caller caller = Caller::current()) const;

  /// The non-blocking forms. Each matches its blocking and enqueued forms on other ranks. With a
  /// stream in its options, the call starts after the work that is on that stream now, and does not
  /// hold the stream back. On a GPU, a call without a stream starts after the work on CUDA's legacy
  /// default stream.
  [[nodiscard]] Request iall_reduce(ConstView input, View output, const ReduceOptions& options = {},
                                    Caller caller = Caller::current()) const;
  [[nodiscard]] Request ireduce(ConstView input, View output, int root,
                                const ReduceOptions& options = {},
                                Caller caller = Caller::current()) const;
  [[nodiscard]] Request ireduce_scatter(ConstView input, View output,
                                        const ReduceScatterOptions& options = {},
                                        Caller caller = Caller::current()) const;
  [[nodiscard]] Request ireduce_scatter_v(ConstRecords input, Records output, Counts counts,
                                          const ReduceScatterOptions& options = {},
                                          Caller caller = Caller::current()) const;
  [[nodiscard]] Request iscan(ConstView input, View output, const ReduceOptions& options = {},
                              Caller caller = Caller::current()) const;
  [[nodiscard]] Request iexclusive_scan(ConstView input, View output,
                                        const ReduceOptions& options = {},
                                        Caller caller = Caller::current()) const;
  [[nodiscard]] Request iall_gather(ConstView input, View output, const CallOptions& options = {},
                                    Caller caller = Caller::current()) const;
  [[nodiscard]] Request iall_gather_v(ConstRecords input, Records output, Counts counts,
                                      const CallOptions& options = {},
                                      Caller caller = Caller::current()) const;
  [[nodiscard]] Request igather(ConstView input, View output, int root,
                                const CallOptions& options = {},
                                Caller caller = Caller::current()) const;
  [[nodiscard]] Request igather_v(ConstRecords input, Records output, Counts counts, int root,
                                  const CallOptions& options = {},
                                  Caller caller = Caller::current()) const;
  [[nodiscard]] Request ibroadcast(ConstView input, View output, int root,
                                   const CallOptions& options = {},
                                   Caller caller = Caller::current()) const;
  [[nodiscard]] Request iscatter(ConstView input, View output, int root,
                                 const CallOptions& options = {},
                                 Caller caller = Caller::current()) const;
  [[nodiscard]] Request iscatter_v(ConstRecords input, Records output, Counts counts, int root,
                                   const CallOptions& options = {},
                                   Caller caller = Caller::current()) const;
  [[nodiscard]] Request iall_to_all(ConstRecords input, Records output,
                                    const CallOptions& options = {},
                                    Caller caller = Caller::current()) const;
  [[nodiscard]] Request iall_to_all_v(ConstRecords input, Records output, Counts input_counts,
                                      Counts output_counts, const CallOptions& options = {},
                                      Caller caller = Caller::current()) const;
  [[nodiscard]] Request ibarrier(const CallOptions& options = {},
                                 Caller caller = Caller::current()) const;
  [[nodiscard]] Request isend(ConstView input, Envelope to, const CallOptions& options = {},
                              Caller caller = Caller::current()) const;
  [[nodiscard]] Request irecv(View output, Envelope from, const CallOptions& options = {},
                              Caller caller = Caller::current()) const;
  /// `info` is written when the message has come, so it must outlive the call, as the output does.
  [[nodiscard]] Request irecv_up_to(Records output, Envelope from, MessageInfo& info,
                                    const CallOptions& options = {},
                                    Caller caller = Caller::current()) const;
  [[nodiscard]] Request iexchange(ConstView input, Envelope to, View output, Envelope from,
                                  const CallOptions& options = {},
                                  Caller caller = Caller::current()) const;

  /// Collective and blocking. The ranks that give the same `color` form a new group, in the order
  /// of their keys, and then of their ranks here. A rank that gives kNobody gets an empty Group.
  [[nodiscard]] Group split(int color, int key = 0, const GroupOptions& options = {}) const;

  /// Collective and blocking. A new group of the same ranks, whose calls never meet this one's.
  /// Give each thread, or each library, its own. On GPUs, all groups still keep one order.
  [[nodiscard]] Group duplicate(const GroupOptions& options = {}) const;

  /// Collective and blocking. A new MPI communicator of the group's ranks, in their order, as HDF5
  /// or ScaLAPACK need. It is yours: it outlives the group, and you free it with MPI_Comm_free.
  [[nodiscard]] MPI_Comm make_mpi_comm() const;

  /// Collective and blocking. On GPUs, NCCL connects the ranks during their first call, which waits
  /// for all of them even if it is enqueued. This connects them now, for gathers, and for sums of
  /// that dtype in that order. Fsdp::build does so for a model. A context without a GPU does not
  /// need it.
  void connect(DType dtype = DType::bf16, SumOrder order = SumOrder::automatic) const;

  /// Local. How long this rank waits for the others in this group's calls, also in those under way.
  /// kNoTimeout turns the limit off.
  void set_timeout(std::chrono::duration<double> timeout) const;
  [[nodiscard]] std::chrono::duration<double> timeout() const;

  /// Collective and blocking. Ranks may ask for different counts.
  /// On the host, any group whose ranks on this node all belong to this one reads the buffer, or a
  /// slice of it, in place. On a GPU it comes from ncclMemAlloc, after all pending work is done.
  [[nodiscard]] Buffer allocate(std::size_t count, DType dtype,
                                const AllocateOptions& options = {}) const;

  /// Local. Any thread may call it.
  [[nodiscard]] Counters counters() const;

  /// Collective and blocking, with the same result on all ranks. It looks at the last 1,024
  /// finished calls on each device that need all ranks: all_reduce, all_gather, reduce_scatter,
  /// all_to_all and barrier.
  [[nodiscard]] Lateness lateness() const;

 private:
  friend struct detail::Access;
  std::shared_ptr<detail::Communicator> state_;
};

}  // namespace meshard
