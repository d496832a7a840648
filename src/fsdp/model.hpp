#pragma once

#include <list>
#include <map>
#include <memory>
#include <set>
#include <string_view>

#include "fsdp/clipper.hpp"
#include "fsdp/gatherer.hpp"
#include "fsdp/grad_check.hpp"
#include "fsdp/model_list.hpp"
#include "fsdp/reducer.hpp"
#include "fsdp/shared_grad.hpp"
#include "meshard/fsdp.hpp"
#include "meshard/grad_norm.hpp"
#include "meshard/param.hpp"
#include "meshard/state_dict.hpp"

namespace meshard::detail {

/// The state behind Fsdp and its handles. It knows which phase the model is in, refuses calls that
/// do not belong there, and leaves the scheduling to the gatherer and the reducer.
class Model : public std::enable_shared_from_this<Model> {
 public:
  /// What build() makes.
  struct Built {
    Built(const ModelSpec& spec, const Mesh& mesh, Communicator& all, DeviceStream& compute);

    Shards shards;
    Clipper clipper;
    GradCheck grad_check;
    Gatherer gatherer;
    Reducer reducer;
  };

  /// Models of this rank whose norm was taken together, or with those of other ranks.
  struct Joined {
    std::shared_ptr<const Communicator> group;
    bool has_stages;
    ModelList models;
    std::vector<const Clipper*> clippers;
    JointNorm norm;
  };

  /// A sum_shared_grad that has been prepared, with this model as the first.
  struct SharedSum {
    std::shared_ptr<const Communicator> group;
    std::string name;
    ModelList models;
    SharedGrad sum;
  };

  /// Where a LossScaler has got to with the present gradients.
  enum class Verdict : std::uint8_t { no_scaler, awaited, finite, overflow };

  Model(Mesh mesh, const FsdpOptions& options);

  static std::shared_ptr<Model> make(const Mesh& mesh, const FsdpOptions& options);

  [[nodiscard]] const ModelSpec& spec() const { return spec_; }
  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  [[nodiscard]] Trace& trace() const;

  /// Whether the group has all ranks of the mesh.
  [[nodiscard]] bool is_held_by(const Communicator& group) const;

  // Each accessor throws unless the model is in the phase that it names, which lies within that of
  // the one before. `call` is for the error.
  [[nodiscard]] ModelSpec& before_build(std::string_view call);
  Built& built(std::string_view call);
  Built& between_passes(std::string_view call);
  Built& between_phases(std::string_view call);
  Built& between_steps(std::string_view call);

  void build();

  /// Runs a call that all ranks make. If it is refused here, those that wait for this rank hear so.
  template <class Body>
  auto collectively(Caller caller, const Body& body) {
    begin_collective_call(caller);
    try {
      return body();
    } catch (const Error& error) {
      announce_if_refused(error);
      throw;
    }
  }

  // In model_passes.cpp.
  void begin_pass(PassId pass);
  void end_pass(PassId pass);
  /// The pass's function threw. Neither this nor cancel_passes communicates.
  void drop_pass(PassId pass) noexcept;
  void cancel_passes();
  /// Throws unless the unit has a pass of that kind open.
  void check_open(int unit, bool backward) const;
  void hold(int unit);
  void release(int unit);

  /// These throw unless the parameter's unit is in use, or for a gradient in a backward pass.
  [[nodiscard]] View value(int param);
  [[nodiscard]] View scales(int param);
  [[nodiscard]] View grad(int param, bool overwrite);
  [[nodiscard]] const DistTensor& tensor(int param, bool of_grad) const {
    return tensors_[(2 * param) + (of_grad ? 1 : 0)];
  }

  /// Takes the new flags, by parameter.
  void set_trainable(const std::map<int, bool>& flags);
  [[nodiscard]] std::vector<PieceRange> pieces() const;
  void enable_local_accumulation();

  void finish_backward();
  /// The gradients have changed, so what was measured of them no longer holds.
  void mark_gradients_changed();
  void zero_grad();
  void zero_grad(int param);

  static GradNorm name_norm(std::shared_ptr<Model> model, std::uint64_t number);

  using NormId = std::pair<const Model*, std::uint64_t>;
  static NormId id_of(const GradNorm& norm) { return {norm.model_.get(), norm.number_}; }

  /// Gradients that are not fully reduced can then only be zeroed.
  void spoil_unreduced() noexcept;

  /// Before a save or load touches the shards, or an optimizer's moments, from another stream.
  void settle_for_state() {
    DeviceStream& compute = between_phases("a save or load").shards.compute;
    compute.refuse_capture("a save or load");
    compute.synchronize();
  }

  /// The entry of an array that is laid out as the parameter's piece.
  [[nodiscard]] StateEntry entry_like(int param, View data, std::string_view suffix);

  struct NamedBuffer {
    NamedBuffer(DistTensor of, bool is_transient)
        : tensor(std::move(of)), transient(is_transient) {}

    DistTensor tensor;
    bool transient;
  };

  std::map<std::string, NamedBuffer> buffers;
  std::list<Joined> joined;  ///< Those in which this model came first.
  std::list<SharedSum> shared_sums;
  std::set<int> frozen_since_build;  ///< Parameters that may have been trained.
  Verdict verdict = Verdict::no_scaler;
  NormId measured_by{};  ///< The last norm of the present gradients.

 private:
  struct OpenPass {
    PassId id;
    Trace::OpenRange range;
  };

  // In model_passes.cpp.
  [[nodiscard]] std::optional<std::size_t> find_pass(PassId pass) const;
  [[nodiscard]] Trace::OpenRange open_range(PassId pass) const;
  void close_pass(std::size_t index) noexcept;
  [[noreturn]] void refuse_end(PassId pass) const;

  // In model_capture.cpp.
  void join(Capture& capture, std::string_view call);
  void read_state(StepState& state);
  void set_state(const StepState& state);
  void check_fit(const StepState& captured, StepState& present);
  void refuse_loss_scaler() const;
  void refuse_holds() const;

  Built& running(std::string_view call);
  /// Before work is enqueued. Throws for a capture that the model cannot be part of.
  void check_capture(std::string_view call);
  void begin_collective_call(Caller caller);
  void announce_if_refused(const Error& error);
  void give_gradients(const std::set<int>& buckets);
  [[nodiscard]] const std::string& label(int unit) const { return spec_.units()[unit].label; }

  Mesh mesh_;
  std::shared_ptr<DeviceStream> stream_;  ///< Null for the caller's.
  ModelSpec spec_;
  std::unique_ptr<Built> built_;
  std::vector<DistTensor> tensors_;
  std::vector<OpenPass> passes_;      ///< The earliest first.
  std::optional<int> last_backward_;  ///< Of an unfinished phase.
  std::optional<int> unreduced_;
  std::optional<int> spoilt_by_;
  std::uint64_t phases_ = 0;
};

/// The library's way into a Param.
struct ParamAccess {
  static Param make(std::shared_ptr<Model> model, int index) { return {std::move(model), index}; }
  static const std::shared_ptr<Model>& model(const Param& param) { return param.model_; }

  /// Throws for a parameter of another model.
  static int index_in(const std::shared_ptr<Model>& model, const Param& param);
};

/// The model of a list that an optimizer or a ParamState is given. Throws if the list is empty.
const std::shared_ptr<Model>& owner_of(const std::vector<Param>& params, std::string_view whose);

/// Throws for the model of an empty handle.
Model& model_of(const std::shared_ptr<Model>& model);

/// For each parameter, the tensors of its value and its gradient, which borrow the model's memory.
std::vector<DistTensor> make_pass_tensors(Model& model, Device device);

}  // namespace meshard::detail
