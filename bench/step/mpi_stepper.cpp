#include <mpi.h>

#include <climits>

#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "kernels/host/kernels.hpp"
#include "steppers.hpp"
#include "tools/step_cost.hpp"

namespace meshard::bench {
namespace {

namespace host = kernels::host;
using Kind = tools::StepEvent::Kind;

int from_world(int (*ask)(MPI_Comm, int*)) {
  int answer = 0;
  ask(MPI_COMM_WORLD, &answer);
  return answer;
}

// Without tensor parallelism or exceptions to the precision, a unit is one bucket.
class MpiStepper final : public Stepper {
 public:
  MpiStepper(const tools::ModelShape& model, const FsdpOptions& options, Workload& workload)
      : workload_(workload),
        spec_(tools::spec_of(model, {{{"dp", size_}}, size_}, options)),
        plan_(spec_),
        events_(tools::schedule_of_step(spec_, plan_)),
        dtype_(spec_.params().front().policy.param) {
    for (const detail::Plan::Bucket& bucket : plan_.buckets) {
      if (bucket.shard_count * sizeof(float) > INT_MAX) {
        detail::refuse("MPI cannot count the shards of {}; use more ranks",
                       spec_.units()[bucket.unit].label);
      }
      values_.emplace_back(bucket.shard_count);
      grads_.emplace_back(bucket.shard_count);
      if (dtype_ != DType::f32) wide_.resize(std::max(wide_.size(), bucket.count));
    }
    for (const detail::Plan::Slot& slot : plan_.gather_slots) gathered_.emplace_back(slot.bytes);
    // A blocking reduction needs no second slot.
    for (const detail::Plan::Unit& unit : plan_.units) {
      std::vector<std::byte>& slot = pass_grads_[unit.grad_slot ? 1 : 0];
      slot.resize(std::max(slot.size(), unit.grad_bytes));
    }
    slot_of_.resize(plan_.units.size());
  }

  void prepare() override {
    for_each_piece(values_,
                   [&](View piece, std::size_t offset) { workload_.write_value(piece, offset); });
  }

  void step() override {
    in_passes = {};
    for (const tools::StepEvent& event : events_) {
      if (event.kind == Kind::gather) {
        slot_of_[event.unit] = event.slot;
        gather(plan_.units[event.unit].buckets[0]);
      } else if (event.kind == Kind::reduce_scatter) {
        reduce(plan_.units[event.unit].buckets[0]);
      } else {
        run(event.unit, event.kind == Kind::backward);
      }
    }
  }

  void check() override {
    for_each_piece(grads_,
                   [&](View piece, std::size_t offset) { workload_.check_grad(piece, offset); });
  }

 private:
  template <class Body>
  void for_each_piece(std::vector<std::vector<float>>& shards, const Body& body) const {
    for (int param = 0; param < std::ssize(plan_.params); ++param) {
      const detail::Plan::Piece piece = plan_.piece(spec_, param, rank_);
      body(View(shards[plan_.params[param].bucket]).slice(piece.shard_offset, piece.count),
           piece.part_offset);
    }
  }

  View whole_value(int bucket) {
    const detail::Plan::Bucket& planned = plan_.buckets[bucket];
    if (planned.in_place || planned.count == 0) return values_[bucket];
    return {gathered_[slot_of_[planned.unit]].data(), planned.count, dtype_};
  }

  View whole_grad(int bucket) {
    const detail::Plan::Bucket& planned = plan_.buckets[bucket];
    return {pass_grads_[plan_.units[planned.unit].grad_slot ? 1 : 0].data(), planned.count, dtype_};
  }

  void gather(int bucket) {
    const View whole = whole_value(bucket);
    const View own = whole.slice(rank_ * values_[bucket].size(), values_[bucket].size());
    host::cast(values_[bucket], own, host::stores_for(whole.bytes()));
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_BYTE, whole.data(), static_cast<int>(own.bytes()), MPI_BYTE,
                  MPI_COMM_WORLD);
  }

  // MPI has no 16-bit floats. The pass that widens them also divides, so the average is for free.
  void reduce(int bucket) {
    const View narrow = whole_grad(bucket);
    const View terms = dtype_ == DType::f32 ? narrow : View(wide_).slice(0, narrow.count());
    const void* input = narrow.data();
    if (dtype_ != DType::f32) {
      host::reduce({.inputs = {&input, 1},
                    .input_dtype = dtype_,
                    .output = terms,
                    .divisor = static_cast<double>(size_),
                    .stores = host::stores_for(terms.bytes())});
    }
    MPI_Reduce_scatter_block(terms.data(), grads_[bucket].data(),
                             static_cast<int>(grads_[bucket].size()), MPI_FLOAT, MPI_SUM,
                             MPI_COMM_WORLD);
    if (dtype_ == DType::f32) host::scale(grads_[bucket], 1 / static_cast<float>(size_));
  }

  void run(int unit, bool backward) {
    const detail::Clock::time_point start = detail::Clock::now();
    const auto part_in = [&](View whole, int param) {
      return whole.slice(plan_.params[param].offset, spec_.params()[param].count);
    };
    std::vector<int> params = spec_.units()[unit].params;
    params.insert(params.end(), spec_.units()[unit].tied.begin(), spec_.units()[unit].tied.end());
    for (const int param : params)
      workload_.check_value(part_in(whole_value(plan_.params[param].bucket), param));
    workload_.compute(backward);
    const int last = static_cast<int>(plan_.units.size()) - 1;
    for (const int param : params) {
      const bool is_written = unit != last && spec_.can_use(last, param);
      if (backward && !is_written)
        workload_.write_grad(part_in(whole_grad(plan_.params[param].bucket), param));
    }
    in_passes += detail::Clock::now() - start;
  }

  Workload& workload_;
  int rank_ = from_world(MPI_Comm_rank);
  int size_ = from_world(MPI_Comm_size);
  detail::ModelSpec spec_;
  detail::Plan plan_;
  std::vector<tools::StepEvent> events_;
  DType dtype_;
  std::vector<std::vector<float>> values_;
  std::vector<std::vector<float>> grads_;
  std::vector<std::vector<std::byte>> gathered_;
  std::vector<int> slot_of_;
  std::array<std::vector<std::byte>, 2> pass_grads_;  ///< The second is the tied unit's.
  std::vector<float> wide_;
};

}  // namespace

std::unique_ptr<Stepper> step_with_mpi(const tools::ModelShape& model, const FsdpOptions& options,
                                       Workload& workload) {
  return std::make_unique<MpiStepper>(model, options, workload);
}

}  // namespace meshard::bench
