#pragma once

#include "meshard/redistribution.hpp"
#include "tensor/packing.hpp"

namespace meshard::detail {

/// Runs one rank's part of a Transfer, in rounds that fit its scratch memory. A round reduces, if
/// the source has terms, and then moves. All ranks of both meshes go through as many.
class Mover {
 public:
  /// Collective over the ranks of both meshes.
  Mover(const TensorState& source, const TensorState& target, const RedistributionOptions& options);
  Mover(const Mover&) = delete;
  Mover& operator=(const Mover&) = delete;

  /// Waits for the work on host streams, which reads this object.
  ~Mover();

  /// Local. Throws what run would refuse.
  void check(const TensorState& source, const TensorState& target, const DeviceStream* stream,
             Caller caller) const;

  /// The same, and tells the other ranks, who may be waiting, of a refusal.
  void check_or_announce(const TensorState& source, const TensorState& target,
                         const DeviceStream* stream, Caller caller) const;

  /// Without a stream, it is done on return.
  void run(const TensorState& source, const TensorState& target, DeviceStream* stream,
           Caller caller);

  [[nodiscard]] TransferKind move() const { return move_; }
  [[nodiscard]] std::size_t bytes_sent() const { return bytes_sent_; }
  [[nodiscard]] std::size_t bytes_received() const { return bytes_received_; }
  [[nodiscard]] std::size_t scratch_bytes() const {
    return scratch_ ? scratch_->view().bytes() : 0;
  }

 private:
  /// What a tensor must match to be run with.
  struct Form {
    explicit Form(const TensorState& tensor);

    std::uint64_t print;
    std::vector<std::int64_t> strides;
    std::string text;
  };

  struct Round {
    DeviceStream& stream;
    View source;
    View target;
    Caller caller;
    std::size_t number = 0;
  };

  // mover_plan.cpp
  void count_bytes(const Transfer& plan, DType from, DType to);
  void lay_out(Transfer& plan, const TensorState& source, const TensorState& target,
               Communicator& participants);
  void make_rounds(Communicator& participants, std::optional<std::size_t> budget, DType result);
  [[nodiscard]] std::size_t usual_budget(const Communicator& participants) const;
  void list_local_work(const Transfer& plan, const TensorState& source, const TensorState& target);

  // mover_run.cpp
  void check_fit(const TensorState& source, const TensorState& target,
                 const DeviceStream* stream) const;
  void make_room_in(DeviceStream& stream);
  void enqueue(Round round);
  void reduce(const Round& round);
  void pass_on(const Round& round);
  void pack_results(const Round& round, View packed);
  void submit(Communicator& group, const Round& round, Call call, const UnevenCounts& counts) const;

  std::shared_ptr<Environment> environment_;
  Form source_form_;
  Form target_form_;
  Device device_;
  SumOrder order_;
  TransferKind move_ = TransferKind::local;
  Op op_ = Op::sum;
  double divisor_ = 1;
  int root_ = kNobody;
  bool may_be_in_place_ = false;
  std::size_t bytes_sent_ = 0;
  std::size_t bytes_received_ = 0;
  std::size_t rounds_ = 1;

  std::shared_ptr<Communicator> adders_;
  std::shared_ptr<Communicator> movers_;
  kernels::BoxTable zeroed_;
  kernels::BoxTable kept_;
  Packing terms_;
  Packing sends_;
  Packing receives_;

  std::shared_ptr<Allocation> scratch_;
  View sums_;                  ///< Between a round's reduction and its exchange.
  std::vector<View> results_;  ///< This round's part of the sums, for each of this rank's terms.
  std::shared_ptr<DeviceEvent> last_run_;
  bool has_queued_tasks_ = false;
};

}  // namespace meshard::detail
