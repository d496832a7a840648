#include "meshard/optimizer.hpp"

#include <array>
#include <vector>

#include "core/access.hpp"
#include "core/arithmetic.hpp"
#include "fsdp/model.hpp"
#include "fsdp/update_rules.hpp"

namespace meshard {

using detail::Access;
using detail::ParamAccess;

template <class Options>
struct Optimizer<Options>::State {
  struct Entry {
    int param = 0;
    Options options;
    std::int64_t steps = 0;  ///< Since it has had its moments.
    int moments = 0;
    std::array<View, 2> pieces{};
    bool has_stored_moments = false;  ///< As of a parameter that was frozen before its save.
  };

  State(std::shared_ptr<detail::Model> of_model, const std::vector<Param>& params,
        const Options& options)
      : model(std::move(of_model)),
        shards(detail::model_of(model).built("an optimizer's constructor").shards),
        entry_of(shards.plan.params.size(), -1) {
    detail::check_options(options);
    for (const Param& param : params) {
      const int index = ParamAccess::index_in(model, param);
      if (entry_of[index] >= 0) detail::refuse("an optimizer was given \"{}\" twice", param.name());
      entry_of[index] = static_cast<int>(entries.size());
      entries.push_back({.param = index, .options = options});
    }
    updates.reserve(entries.size());
    provide_moments();
  }

  static std::unique_ptr<State> make(const std::shared_ptr<detail::Model>& model,
                                     const std::vector<Param>& params, const Options& options) {
    return detail::model_of(model).collectively(
        {}, [&] { return std::make_unique<State>(model, params, options); });
  }

  [[nodiscard]] bool trains(const Entry& entry) const {
    return shards.blueprint.params()[entry.param].trainable;
  }

  [[nodiscard]] int moments_wanted(const Entry& entry) const {
    if (entry.has_stored_moments) return static_cast<int>(detail::moment_names(Options()).size());
    return trains(entry) ? detail::moments_for(entry.options) : 0;
  }

  [[nodiscard]] bool lacks_moments(const Entry& entry) const {
    return entry.moments < moments_wanted(entry);
  }

  /// Collective, if any lack them. Each starts on a cache line.
  void provide_moments() {
    const auto room = [&](const Entry& entry) {
      return detail::round_up(shards.piece(entry.param).count, detail::kCacheLine / sizeof(float));
    };
    if (std::ranges::none_of(entries, [&](const Entry& entry) { return lacks_moments(entry); }))
      return;
    std::size_t count = 0;
    for (const Entry& entry : entries) {
      if (lacks_moments(entry)) count += moments_wanted(entry) * room(entry);
    }
    const detail::SetupTurn turn = shards.everyone.runtime().take_setup_turn();
    std::shared_ptr<detail::Allocation> made;
    shards.everyone.setup().all_or_none("allocating an optimizer's moments",
                                        [&] { made = shards.device.allocate(count, DType::f32); });
    memory.push_back(made);
    count = 0;
    for (Entry& entry : entries) {
      for (; lacks_moments(entry); count += room(entry)) {
        entry.pieces[entry.moments++] = made->view().slice(count, shards.piece(entry.param).count);
        entry.steps = 0;
      }
    }
  }

  Entry& entry_for(const Param& param) {
    const int entry = entry_of[ParamAccess::index_in(model, param)];
    if (entry < 0) detail::refuse("the optimizer was not given the parameter \"{}\"", param.name());
    return entries[entry];
  }

  std::shared_ptr<detail::Model> model;
  const detail::Shards& shards;
  std::vector<int> entry_of;  ///< By parameter, or -1.
  std::vector<Entry> entries;
  std::vector<std::shared_ptr<detail::Allocation>> memory;
  std::vector<kernels::Update<decltype(detail::constants_for(Options(), 1))>> updates;
};

template <class Options>
Optimizer<Options>::Optimizer(Fsdp& model, const Options& options)
    : state_(State::make(Access::pointer(model), model.params(), options)) {}

template <class Options>
Optimizer<Options>::Optimizer(const std::vector<Param>& params, const Options& options) {
  if (params.empty()) detail::refuse("an optimizer's list of parameters is empty");
  state_ = State::make(ParamAccess::model(params[0]), params, options);
}

template <class Options>
Optimizer<Options>::Optimizer(Optimizer&&) noexcept = default;
template <class Options>
Optimizer<Options>& Optimizer<Options>::operator=(Optimizer&&) noexcept = default;
template <class Options>
Optimizer<Options>::~Optimizer() = default;

template <class Options>
void Optimizer<Options>::step() {
  constexpr std::string_view kCall = detail::step_name(Options());
  State& state = Access::state(*this);
  detail::Model::Built& parts = state.model->between_steps(kCall);
  if (state.model->verdict == detail::Model::Verdict::awaited) {
    detail::fail(
        ErrorCode::misuse,
        "{} was called on gradients that may have overflowed; call LossScaler::update first",
        kCall);
  }
  if (state.model->verdict == detail::Model::Verdict::overflow) return;
  const detail::Traced range(state.model->trace(), kCall);
  parts.gatherer.expire();
  state.provide_moments();

  state.updates.clear();
  for (auto& entry : state.entries) {
    if (!state.trains(entry)) continue;
    ++entry.steps;
    parts.reducer.sums().note_zeroed(entry.param);
    const View value = parts.shards.value(entry.param);
    if (value.count() == 0) continue;
    const View mean = detail::moments_for(entry.options) > 0 ? entry.pieces[0] : View();
    state.updates.push_back({{value, parts.shards.grad(entry.param), mean, entry.pieces[1]},
                             detail::constants_for(entry.options, entry.steps)});
  }
  parts.shards.kernels.update(parts.shards.compute, state.updates);
}

template <class Options>
void Optimizer<Options>::set_learning_rate(double rate) {
  detail::check_options(Options{.learning_rate = rate});
  for (auto& entry : Access::state(*this).entries) entry.options.learning_rate = rate;
}

template <class Options>
Options Optimizer<Options>::options(const Param& param) const {
  return Access::state(*this).entry_for(param).options;
}

template <class Options>
void Optimizer<Options>::set_options(const Param& param, const Options& options) {
  detail::check_options(options);
  Access::state(*this).entry_for(param).options = options;
}

template <class Options>
std::size_t Optimizer<Options>::memory() const {
  std::size_t bytes = 0;
  for (const auto& moments : Access::state(*this).memory) bytes += detail::bytes_in(moments);
  return bytes;
}

template <class Options>
std::vector<StateEntry> Optimizer<Options>::state_entries() {
  State& state = Access::state(*this);
  state.provide_moments();
  state.model->settle_for_state();
  std::vector<StateEntry> all;
  for (auto& entry : state.entries) {
    if (entry.moments == 0) continue;
    const Param param = ParamAccess::make(state.model, entry.param);
    all.push_back({param.name() + ".step", {}, {Box()}, {&entry.steps, 1}});
    for (int moment = 0; moment < entry.moments; ++moment) {
      all.push_back({param.name() + std::string(detail::moment_names(Options()).at(moment)),
                     param.shape(),
                     param.shard_boxes(),
                     entry.pieces.at(moment),
                     {},
                     {},
                     state.model->mesh().ranks()[0]});
    }
  }
  return all;
}

template <class Options>
void Optimizer<Options>::expect(const std::function<bool(const std::string&)>& is_stored) {
  State& state = Access::state(*this);
  for (auto& entry : state.entries) {
    entry.has_stored_moments = is_stored(state.shards.blueprint.params()[entry.param].name +
                                         std::string(detail::moment_names(Options())[0]));
  }
}

template class Optimizer<AdamWOptions>;
template class Optimizer<SgdOptions>;

}  // namespace meshard
