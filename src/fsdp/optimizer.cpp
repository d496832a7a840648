#include "meshard/optimizer.hpp"

#include "fsdp/updater.hpp"

namespace meshard {

using detail::Access;

namespace {

template <class Options>
std::unique_ptr<detail::Updater> updater_for(const std::shared_ptr<detail::Model>& model,
                                             const std::vector<Param>& params,
                                             const Options& options) {
  return detail::model_of(model).collectively(
      {}, [&] { return std::make_unique<detail::UpdaterBy<Options>>(model, params, options); });
}

std::shared_ptr<detail::Model> owner_of(const std::vector<Param>& params) {
  if (params.empty()) detail::refuse("an optimizer's list of parameters is empty");
  return detail::ParamAccess::model(params[0]);
}

template <class Options>
detail::UpdaterBy<Options>& updater_of(const Optimizer& optimizer) {
  return static_cast<detail::UpdaterBy<Options>&>(Access::state(optimizer));
}

template <class Options>
void edit_in(const Optimizer& optimizer, const Param& param,
             const std::function<void(Options&)>& edit) {
  Options edited = updater_of<Options>(optimizer).options_of(param);
  edit(edited);
  updater_of<Options>(optimizer).set_options(param, edited);
}

}  // namespace

Optimizer::Optimizer(std::unique_ptr<detail::Updater> state) : state_(std::move(state)) {}
Optimizer::Optimizer(Optimizer&& other) noexcept = default;
Optimizer& Optimizer::operator=(Optimizer&& other) noexcept = default;
Optimizer::~Optimizer() = default;

void Optimizer::step(Caller caller) { Access::state(*this).step(caller); }
void Optimizer::set_learning_rate(double rate) { Access::state(*this).set_learning_rate(rate); }
std::size_t Optimizer::state_bytes() const { return Access::state(*this).state_bytes(); }
std::vector<StateEntry> Optimizer::state_entries() { return Access::state(*this).state_entries(); }

void Optimizer::prepare_entries(const std::function<bool(const std::string&)>& is_stored) {
  Access::state(*this).prepare_entries(is_stored);
}

AdamW::AdamW(Fsdp& model, const AdamWOptions& options)
    : Optimizer(updater_for(Access::pointer(model), model.params(), options)) {}

AdamW::AdamW(const std::vector<Param>& params, const AdamWOptions& options)
    : Optimizer(updater_for(owner_of(params), params, options)) {}

AdamWOptions AdamW::options(const Param& param) const {
  return updater_of<AdamWOptions>(*this).options_of(param);
}

void AdamW::edit_options(const Param& param, const std::function<void(AdamWOptions&)>& edit) {
  edit_in(*this, param, edit);
}

Sgd::Sgd(Fsdp& model, const SgdOptions& options)
    : Optimizer(updater_for(Access::pointer(model), model.params(), options)) {}

Sgd::Sgd(const std::vector<Param>& params, const SgdOptions& options)
    : Optimizer(updater_for(owner_of(params), params, options)) {}

SgdOptions Sgd::options(const Param& param) const {
  return updater_of<SgdOptions>(*this).options_of(param);
}

void Sgd::edit_options(const Param& param, const std::function<void(SgdOptions&)>& edit) {
  edit_in(*this, param, edit);
}

}  // namespace meshard
