#pragma once

#include <array>
#include <vector>

#include "core/access.hpp"
#include "core/arithmetic.hpp"
#include "fsdp/model.hpp"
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
class UpdaterBy final : public Updater {
 public:
  UpdaterBy(std::shared_ptr<Model> model, const std::vector<Param>& params, const Options& options)
      : model_(std::move(model)),
        shards_(model_of(model_).built("an optimizer's constructor").shards),
        entry_of_(shards_.plan.params.size(), -1) {
    check_options(options);
    for (const Param& param : params) {
      const int index = ParamAccess::index_in(model_, param);
      if (entry_of_[index] >= 0) refuse("an optimizer was given \"{}\" twice", param.name());
      entry_of_[index] = static_cast<int>(entries_.size());
      entries_.push_back({.param = index, .options = options});
      params_.push_back(index);
    }
    requests_.reserve(entries_.size());
    updates_.reserve(entries_.size());
    rules_.resize(entries_.size());
    shards_.everyone.bootstrap().all_or_none("allocating for an optimizer's steps", [&] {
      steps_ = shards_.device.allocate(entries_.size(), DType::i64);
      plans_ = shards_.device.allocate(entries_.size() * sizeof(UpdatePlan), DType::u8);
      device_rules_ = shards_.device.allocate(entries_.size() * sizeof(Rule), DType::u8);
    });
    provide_moments();
  }

  void step(Caller caller) override {
    model_->collectively(caller, [&] { take_step(); });
  }

  void set_learning_rate(double rate) override {
    check_options(Options{.learning_rate = rate});
    before_change("Optimizer::set_learning_rate");
    for (auto& entry : entries_) entry.options.learning_rate = rate;
  }

  [[nodiscard]] const Options& options_of(const Param& param) { return entry_for(param).options; }

  void set_options(const Param& param, const Options& options) {
    check_options(options);
    Entry& entry = entry_for(param);
    before_change("a change of an optimizer's options");
    entry.options = options;
  }

  [[nodiscard]] std::size_t state_bytes() const override {
    std::size_t bytes = 0;
    for (const auto& moments : memory_) bytes += bytes_in(moments);
    return bytes;
  }

  std::vector<StateEntry> state_entries() override {
    shards_.device.refuse_capture("a save or load");
    provide_moments();
    model_->settle_for_state();
    std::vector<StateEntry> all;
    for (auto& entry : entries_) {
      if (entry.moments == 0) continue;
      const Param param = ParamAccess::make(model_, entry.param);
      all.push_back({.name = param.name() + ".step",
                     .shape = {},
                     .boxes = {Box()},
                     .data = steps_of(entry),
                     .zero_if_absent = entry.was_saved_without_moments});
      for (int moment = 0; moment < entry.moments; ++moment) {
        all.push_back({.name = param.name() + std::string(moment_names(Options()).at(moment)),
                       .shape = param.shape(),
                       .boxes = param.shard_boxes(),
                       .data = entry.pieces.at(moment),
                       .replica = model_->mesh().ranks()[0],
                       .is_duplicate = !shards_.is_first_copy[entry.param],
                       .zero_if_absent = entry.was_saved_without_moments});
      }
    }
    return all;
  }

  void prepare_entries(const std::function<bool(const std::string&)>& is_stored) override {
    for (auto& entry : entries_) {
      const std::string& name = shards_.spec.params()[entry.param].name;
      entry.has_stored_moments = is_stored(name + std::string(moment_names(Options())[0]));
      entry.was_saved_without_moments = !entry.has_stored_moments && !is_stored(name + ".step");
    }
  }

 private:
  using Rule = decltype(rule_of(Options()));
  using UpdatePlan = kernels::UpdatePlan<typename Rule::Step>;

  struct Entry {
    int param = 0;
    Options options;
    int moments = 0;
    std::array<View, 2> pieces{};
    // What the latest load had for the parameter.
    bool has_stored_moments = false;  ///< It may have been frozen after it got them.
    bool was_saved_without_moments = false;
  };

  void before_change(std::string_view call) {
    // The change would happen once, and not at this point of each launch.
    shards_.device.refuse_capture(call);
    rules_have_changed_ = true;
  }

  void upload_rules() {
    if (!rules_have_changed_) return;
    for (std::size_t index = 0; index < entries_.size(); ++index)
      rules_[index] = rule_of(entries_[index].options);
    shards_.kernels.upload(shards_.compute,
                           {rules_.data(), rules_.size() * sizeof(Rule), DType::u8},
                           device_rules_->view());
    rules_have_changed_ = false;
  }

  /// The graph reads the rules from device memory, which is brought up to date before each launch.
  void join(Capture& capture) {
    std::vector<int> moments;
    moments.reserve(entries_.size());
    for (const Entry& entry : entries_) moments.push_back(moments_for(entry.options));
    const auto check = [this, alive = std::weak_ptr(is_alive_), moments] {
      if (alive.expired()) fail(ErrorCode::misuse, "its optimizer has been destroyed");
      if (std::ranges::equal(entries_, moments, {},
                             [](const Entry& entry) { return moments_for(entry.options); })) {
        return;
      }
      fail(ErrorCode::misuse,
           "an optimizer's momentum was turned on or off since the capture; take one ordinary "
           "step, and capture the work again");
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
    parts.gatherer.expire();
    provide_moments();
    parts.grad_check.run(params_, parts.reducer.used());
    if (Capture* capture = shards_.compute.capture(kCall)) {
      join(*capture);
    } else {
      upload_rules();
    }

    requests_.clear();
    const auto* rules = static_cast<const Rule*>(device_rules_->view().data());
    updates_.clear();
    auto* plan = static_cast<UpdatePlan*>(plans_->view().data());
    for (const Entry& entry : entries_) {
      if (!trains(entry)) continue;
      parts.reducer.mark_zeroed(entry.param);
      // As in PyTorch, SGD's momentum starts with the first step that has any.
      const bool uses_moments = moments_for(entry.options) > 0;
      auto* steps = uses_moments ? static_cast<std::int64_t*>(steps_of(entry).data()) : nullptr;
      requests_.push_back(
          {rules + entry_of_[entry.param], parts.grad_check.is_used(entry.param), steps, plan++});
      const View value = shards_.value(entry.param);
      if (value.count() == 0) continue;
      const View mean = uses_moments ? entry.pieces[0] : View();
      updates_.push_back(
          {{value, shards_.grad(entry.param), mean, entry.pieces[1]}, requests_.back().plan});
    }
    shards_.kernels.plan(shards_.compute, requests_, parts.grad_check.culprits());
    shards_.kernels.update(shards_.compute, updates_);
  }

  [[nodiscard]] View steps_of(const Entry& entry) const {
    return steps_->view().slice(entry_of_[entry.param], 1);
  }

  [[nodiscard]] bool trains(const Entry& entry) const {
    return shards_.spec.params()[entry.param].trainable;
  }

  [[nodiscard]] int moments_wanted(const Entry& entry) const {
    if (entry.has_stored_moments) return static_cast<int>(moment_names(Options()).size());
    return trains(entry) ? moments_for(entry.options) : 0;
  }

  [[nodiscard]] bool lacks_moments(const Entry& entry) const {
    return entry.moments < moments_wanted(entry);
  }

  /// Collective, if any lack them. Each starts on a cache line.
  void provide_moments() {
    const auto room = [&](const Entry& entry) {
      return round_up(shards_.piece(entry.param).count, kCacheLine / sizeof(float));
    };
    if (std::ranges::none_of(entries_, [&](const Entry& entry) { return lacks_moments(entry); }))
      return;
    shards_.device.refuse_capture(
        "an optimizer's first step after unfreezing or turning on momentum, which allocates,");
    std::size_t count = 0;
    for (const Entry& entry : entries_) {
      if (lacks_moments(entry)) count += moments_wanted(entry) * room(entry);
    }
    const SetupLock setting_up = shards_.everyone.environment().lock_setup();
    std::shared_ptr<Allocation> made;
    shards_.everyone.bootstrap().all_or_none("allocating an optimizer's moments", [&] {
      made = shards_.device.allocate(count, DType::f32);
    });
    memory_.push_back(made);
    count = 0;
    for (Entry& entry : entries_) {
      for (; lacks_moments(entry); count += room(entry)) {
        entry.pieces[entry.moments++] = made->view().slice(count, shards_.piece(entry.param).count);
      }
    }
  }

  Entry& entry_for(const Param& param) {
    const int entry = entry_of_[ParamAccess::index_in(model_, param)];
    if (entry < 0) refuse("the optimizer was not given the parameter \"{}\"", param.name());
    return entries_[entry];
  }

  std::shared_ptr<Model> model_;
  const Shards& shards_;
  std::vector<int> entry_of_;  ///< By parameter, or -1.
  std::vector<Entry> entries_;
  std::vector<std::shared_ptr<Allocation>> memory_;
  std::vector<int> params_;  ///< By entry.
  /// By entry: the steps that used its moments. Only the device knows which steps it has skipped.
  std::shared_ptr<Allocation> steps_;
  std::shared_ptr<Allocation> plans_;
  std::vector<Rule> rules_;  ///< By entry, like their copy on the device.
  std::shared_ptr<Allocation> device_rules_;
  bool rules_have_changed_ = true;
  std::shared_ptr<char> is_alive_ = std::make_shared<char>();  ///< Graphs watch it.
  std::vector<kernels::PlanRequest<Rule>> requests_;
  std::vector<kernels::Update<typename Rule::Step>> updates_;
};

}  // namespace meshard::detail
