#include "meshard/muon.hpp"

#include "core/views.hpp"
#include "fsdp/muon_exchange.hpp"
#include "fsdp/updater.hpp"

namespace meshard {
namespace detail {
namespace {

void check_muon_arguments(const std::vector<Param>& params, const MatrixMultiplier& multiplier) {
  if (!multiplier.multiply) refuse("Muon needs a function that multiplies matrices");
  if (multiplier.dtype != DType::f32 && multiplier.dtype != DType::bf16)
    refuse("Muon's products are in {}, but must be in f32 or bf16", name_of(multiplier.dtype));
  for (const Param& param : params) {
    if (param.shape().size() == 2 || param.shape().size() == 3) continue;
    refuse(
        "Muon was given \"{}\" of shape [{}], which is neither a matrix nor a stack of matrices; "
        "give it to an AdamW",
        param.name(), join(param.shape()));
  }
}

class MuonUpdater final : public UpdaterBy<MuonOptions> {
 public:
  MuonUpdater(std::shared_ptr<Model> model, const std::vector<Param>& params,
              MatrixMultiplier multiplier, const MuonOptions& options)
      : UpdaterBy(std::move(model), params, options), multiplier_(std::move(multiplier)) {
    trained_.reserve(params.size());
    provide();
  }

  [[nodiscard]] std::size_t state_bytes() const override {
    return UpdaterBy::state_bytes() + (exchange_ ? exchange_->bytes() : 0);
  }

 protected:
  /// Frozen matrices get no owner, so freezing or unfreezing one makes a new plan.
  void provide() override {
    if (is_half_done_) {
      fail(ErrorCode::misuse,
           "Muon::step was called after an earlier step threw, which had updated the momenta but "
           "not the weights; end the job, and resume from a checkpoint");
    }
    UpdaterBy::provide();
    trained_.clear();
    for (const int param : state_.params()) {
      if (shards_.spec.params()[param].trainable) trained_.push_back(param);
    }
    if (exchange_ && exchange_->params() == trained_) return;
    shards_.device.refuse_capture(
        "Muon's first step after freezing or unfreezing, which allocates,");
    const SetupLock setting_up = shards_.everyone.environment().lock_setup();
    std::string description(name_of(multiplier_.dtype));
    for (const int param : trained_) description += "\n" + shards_.spec.params()[param].name;
    shards_.everyone.bootstrap().agree("choosing the owners of Muon's matrices", description);
    exchange_.reset();
    exchange_ =
        std::make_shared<MuonExchange>(shards_, model_->mesh(), trained_, multiplier_.dtype);
    updates_.reserve(exchange_->runs().size());
  }

  void update() override {
    // A graph needs these buffers even after a new plan has replaced them.
    Capture* const capture = shards_.compute.capture("Muon::step");
    if (capture != nullptr) capture->keep(exchange_);
    is_half_done_ = capture == nullptr;
    shards_.shard_kernels.zero(shards_.shard_stream, exchange_->outbox());
    run_stage(0);
    exchange_->run(multiplier_, [this](int param) -> const MuonOptions& {
      return options_[state_.entry_of(param)];
    });
    run_stage(1);
    is_half_done_ = false;
  }

 private:
  /// See rules_of.
  void run_stage(std::size_t stage) {
    updates_.clear();
    for (const MuonPlan::Run& run : exchange_->runs()) {
      const std::size_t entry = state_.entry_of(run.param);
      const kernels::UpdateTensors all = state_.tensors_of(entry);
      const auto of_run = [&](View piece) { return piece.slice(run.in_piece, run.count); };
      const View direction = exchange_->outbox().slice(run.in_outbox, run.count);
      updates_.push_back({stage == 0 ? kernels::UpdateTensors{.value = direction,
                                                              .grad = of_run(all.grad),
                                                              .mean = of_run(all.mean)}
                                     : kernels::UpdateTensors{.value = of_run(all.value),
                                                              .grad = direction,
                                                              .part = all.part,
                                                              .first = all.first + run.in_piece},
                          plan_of(entry, stage)});
    }
    shards_.shard_kernels.update(shards_.shard_stream, updates_);
  }

  MatrixMultiplier multiplier_;
  std::vector<int> trained_;  ///< Kept, so that a step allocates nothing.
  std::shared_ptr<MuonExchange> exchange_;
  bool is_half_done_ = false;
};

std::unique_ptr<Updater> make_muon(const std::vector<Param>& params,
                                   const MatrixMultiplier& multiplier, const MuonOptions& options) {
  const std::shared_ptr<Model>& model = owner_of(params, "an optimizer's");
  return model_of(model).collectively({}, [&] {
    check_options(options);
    check_muon_arguments(params, multiplier);
    return std::make_unique<MuonUpdater>(model, params, multiplier, options);
  });
}

}  // namespace
}  // namespace detail

Muon::Muon(const std::vector<Param>& params, const MatrixMultiplier& multiplier,
           const MuonOptions& options)
    : Optimizer(detail::make_muon(params, multiplier, options)) {}

MuonOptions Muon::options(const Param& param) const {
  return detail::updater_of<MuonOptions>(*this).options_of(param);
}

void Muon::edit_options(const Param& param, const std::function<void(MuonOptions&)>& edit) {
  detail::updater_of<MuonOptions>(*this).edit_options(param, edit);
}

}  // namespace meshard
