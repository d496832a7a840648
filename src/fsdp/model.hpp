#pragma once

#include <memory>
#include <string_view>

#include "fsdp/clipper.hpp"
#include "fsdp/gatherer.hpp"
#include "fsdp/reducer.hpp"
#include "meshard/group.hpp"

namespace meshard::detail {

/// The state behind Fsdp and its handles. It knows which phase the model is in, refuses calls that
/// do not belong there, and leaves the scheduling to the gatherer and the reducer.
class Model {
 public:
  Model(Group group, const FsdpOptions& options);

  static std::shared_ptr<Model> make(const Group& group, const FsdpOptions& options);

  [[nodiscard]] const Blueprint& blueprint() const { return blueprint_; }

  // Each accessor throws unless the model is in the phase that it names. `call` is for the error.
  [[nodiscard]] Blueprint& before_build(std::string_view call);
  [[nodiscard]] Shards& built(std::string_view call);
  [[nodiscard]] Shards& between_steps(std::string_view call);

  void build();

  void begin_pass(int unit, bool backward);
  void end_pass();
  /// The pass's body threw. Does not communicate.
  void drop_pass() noexcept;
  [[nodiscard]] ConstView value(int param);
  [[nodiscard]] View grad(int param, bool overwrite);

  void finish_backward();
  /// Returns the norm's number.
  std::uint64_t clip_grad_norm(double max_norm);
  [[nodiscard]] double grad_norm(std::uint64_t number) const {
    return scheduler_->clipper.norm(number);
  }
  void invalidate(std::string_view call);

 private:
  struct Scheduler {
    Scheduler(const Blueprint& blueprint, GroupState& group, DeviceStream& compute);

    Shards shards;
    Clipper clipper;
    Gatherer gatherer;
    Reducer reducer;
  };

  struct OpenPass {
    int unit = 0;
    bool backward = false;
  };

  Scheduler& between_passes(std::string_view call);
  void check_access(int param) const;
  [[nodiscard]] const std::string& label(int unit) const { return blueprint_.units()[unit].label; }

  Group group_;
  std::shared_ptr<DeviceStream> stream_;  ///< Null for the caller's.
  Blueprint blueprint_;
  std::unique_ptr<Scheduler> scheduler_;
  bool in_pass_ = false;
  OpenPass pass_;
  bool in_backward_ = false;
  bool spoilt_ = false;
};

}  // namespace meshard::detail
