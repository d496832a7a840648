#pragma once

#include <vector>

#include "core/access.hpp"
#include "core/text.hpp"
#include "fsdp/optimizer_state.hpp"
#include "fsdp/setting_reader.hpp"
#include "fsdp/update_rules.hpp"

namespace meshard::detail {

/// What an Optimizer does.
class Updater : public Stateful {
 public:
  virtual void step(Caller caller) = 0;
  virtual void set_learning_rate(double rate) = 0;
  [[nodiscard]] virtual std::size_t state_bytes() const = 0;
};

/// `Options` choose the rule.
template <class Options>
class UpdaterBy : public Updater {
 public:
  /// The options have been checked.
  UpdaterBy(std::shared_ptr<Model> model, const std::vector<Param>& params, const Options& options)
      : model_(std::move(model)),
        state_(model_, params, moment_names(options),
               /*may_lack_moments=*/moments_for(Options()) == 0),
        shards_(model_->built("an optimizer's constructor").shards),
        options_(params.size(), options),
        rules_(params.size()) {
    requests_.reserve(kStages * params.size());
    updates_.reserve(params.size());
    shards_.everyone.bootstrap().all_or_none("allocating for an optimizer's steps", [&] {
      AnyDevice& device = shards_.shard_device;
      plans_ = device.allocate(kStages * params.size() * sizeof(UpdatePlan), DType::u8);
      device_rules_ = device.allocate(params.size() * sizeof(Rules), DType::u8);
    });
    for (std::size_t entry = 0; entry < params.size(); ++entry)
      state_.set_moments_used(entry, moments_for(options));
    state_.provide_moments();
  }

  void step(Caller caller) override {
    model_->collectively(caller, [&] { take_step(); });
  }

  void set_learning_rate(double rate) override {
    check_options(Options{.learning_rate = rate});
    before_change("Optimizer::set_learning_rate");
    for (Options& options : options_) options.learning_rate = rate;
  }

  [[nodiscard]] const Options& options_of(const Param& param) const {
    return options_[state_.entry_of(param)];
  }

  void edit_options(const Param& param, const std::function<void(Options&)>& edit) {
    Options edited = options_of(param);
    edit(edited);
    check_options(edited);
    set_options(state_.entry_of(param), edited);
  }

  [[nodiscard]] std::size_t state_bytes() const override { return state_.bytes(); }
  std::vector<StateEntry> state_entries() override { return state_.state_entries(); }
  void prepare_entries(const std::function<bool(const std::string&)>& is_stored) override {
    state_.prepare_entries(is_stored);
  }

  std::vector<Setting> settings() override {
    std::vector<Setting> all;
    for (std::size_t entry = 0; entry < options_.size(); ++entry) {
      for_each_option(options_[entry], [&](std::string_view option, auto value) {
        // A schedule sets the learning rate anew in each step.
        all.push_back({setting_name(entry, option), static_cast<double>(value),
                       /*is_compared=*/option != "learning_rate"});
      });
    }
    return all;
  }

  void restore_settings(const std::vector<Setting>& stored) override {
    const SettingReader values(stored);
    std::vector<Options> restored = options_;
    for (std::size_t entry = 0; entry < restored.size(); ++entry) {
      for_each_option(restored[entry], [&](std::string_view option, auto& field) {
        values.read(setting_name(entry, option), field);
      });
      check_options(restored[entry]);
    }
    for (std::size_t entry = 0; entry < restored.size(); ++entry)
      set_options(entry, restored[entry]);
  }

 protected:
  using Rules = decltype(rules_of(Options(), Shape()));
  using Rule = typename Rules::value_type;
  using UpdatePlan = kernels::UpdatePlan<typename Rule::Step>;
  static constexpr std::size_t kStages = std::tuple_size_v<Rules>;

  /// Collective, before a step does anything. Allocates what that step lacks.
  virtual void provide() { state_.provide_moments(); }

  /// Enqueues the updates, after their plans.
  virtual void update() {
    updates_.clear();
    for (std::size_t entry = 0; entry < options_.size(); ++entry) {
      const kernels::UpdateTensors tensors = state_.tensors_of(entry);
      if (described(entry).trainable && tensors.value.count() > 0)
        updates_.push_back({tensors, plan_of(entry, 0)});
    }
    shards_.shard_kernels.update(shards_.shard_stream, updates_);
  }

  [[nodiscard]] const ModelSpec::Param& described(std::size_t entry) const {
    return shards_.spec.params()[state_.params()[entry]];
  }

  [[nodiscard]] UpdatePlan* plan_of(std::size_t entry, std::size_t stage) const {
    return static_cast<UpdatePlan*>(plans_->view().data()) + (entry * kStages) + stage;
  }

  // NOLINTBEGIN(*-non-private-member-variables-in-classes)
  std::shared_ptr<Model> model_;
  OptimizerState state_;
  const Shards& shards_;
  std::vector<Options> options_;  ///< By entry.
  std::vector<kernels::Update<typename Rule::Step>> updates_;
  // NOLINTEND(*-non-private-member-variables-in-classes)

 private:
  [[nodiscard]] std::string setting_name(std::size_t entry, std::string_view option) const {
    return fmt::format("{}.{}", described(entry).name, option);
  }

  void before_change(std::string_view call) {
    // The change would happen once, and not at this point of each launch.
    shards_.device.refuse_capture(call);
    rules_have_changed_ = true;
  }

  void set_options(std::size_t entry, const Options& options) {
    before_change("a change of an optimizer's options");
    options_[entry] = options;
    state_.set_moments_used(entry, moments_for(options));
  }

  void upload_rules() {
    if (!rules_have_changed_) return;
    for (std::size_t entry = 0; entry < options_.size(); ++entry) {
      rules_[entry] = rules_of(options_[entry], described(entry).shape);
      // By name, so that the stages that share a weight round it alike.
      if (options_[entry].stochastic_rounding && described(entry).policy.stored != DType::f32)
        rules_[entry].back().rounding_seed = fingerprint(described(entry).name) | 1;
    }
    shards_.shard_kernels.upload(shards_.shard_stream,
                                 {rules_.data(), rules_.size() * sizeof(Rules), DType::u8},
                                 device_rules_->view());
    rules_have_changed_ = false;
  }

  /// The graph reads the rules from device memory, which is brought up to date before each launch.
  void join(Capture& capture) {
    const auto check = [this, alive = std::weak_ptr(is_alive_), captured = options_] {
      if (alive.expired()) fail(ErrorCode::misuse, "its optimizer has been destroyed");
      if (std::ranges::equal(options_, captured, launch_alike<Options>)) return;
      fail(ErrorCode::misuse,
           "{} since the capture; take one ordinary step, and capture the work again",
           std::is_same_v<Options, MuonOptions> ? "Muon's iteration was changed"
                                                : "an optimizer's momentum was turned on or off");
    };
    capture.add({.check = check, .before_launch = [this] { upload_rules(); }});
  }

  void take_step() {
    constexpr std::string_view kCall = step_name(Options());
    Model::Built& parts = model_->between_steps(kCall);
    if (model_->verdict == Model::Verdict::awaited) {
      fail(ErrorCode::misuse,
           "{} was called on gradients that may have overflowed; call LossScaler::update first",
           kCall);
    }
    if (model_->verdict == Model::Verdict::overflow) return;
    const Traced range(model_->trace(), kCall);
    parts.gatherer.invalidate();
    provide();
    parts.grad_check.run(state_.params(), parts.reducer.used());
    if (Capture* capture = shards_.compute.capture(kCall)) {
      join(*capture);
    } else {
      upload_rules();
    }

    requests_.clear();
    const auto* rules = static_cast<const Rule*>(device_rules_->view().data());
    for (std::size_t entry = 0; entry < options_.size(); ++entry) {
      if (!described(entry).trainable) continue;
      const int param = state_.params()[entry];
      parts.reducer.mark_zeroed(param);
      for (std::size_t stage = 0; stage < kStages; ++stage) {
        // As in PyTorch, SGD's momentum starts with the first step that has any.
        requests_.push_back({.rule = rules + (entry * kStages) + stage,
                             .is_used = parts.grad_check.is_used(param),
                             .steps = stage + 1 == kStages ? state_.steps_of(entry) : nullptr,
                             .plan = plan_of(entry, stage),
                             .uses_moments = moments_for(options_[entry]) > 0});
      }
    }
    shards_.shard_kernels.plan(shards_.shard_stream, requests_, parts.grad_check.culprits());
    update();
  }

  std::shared_ptr<Allocation> plans_;
  std::vector<Rules> rules_;  ///< By entry, like their copy on the device.
  std::shared_ptr<Allocation> device_rules_;
  bool rules_have_changed_ = true;
  std::shared_ptr<char> is_alive_ = std::make_shared<char>();  ///< Graphs watch it.
  std::vector<kernels::PlanRequest<Rule>> requests_;
};

template <class Options>
UpdaterBy<Options>& updater_of(const Optimizer& optimizer) {
  return static_cast<UpdaterBy<Options>&>(Access::state(optimizer));
}

}  // namespace meshard::detail
