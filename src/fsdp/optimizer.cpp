#include "meshard/optimizer.hpp"

#include "fsdp/updater.hpp"

namespace meshard {

using detail::Access;
using detail::updater_of;

namespace {

template <class Options>
std::unique_ptr<detail::Updater> updater_for(const std::shared_ptr<detail::Model>& model,
                                             const std::vector<Param>& params,
                                             const Options& options) {
  return detail::model_of(model).collectively({}, [&] {
    detail::check_options(options);
    return std::make_unique<detail::UpdaterBy<Options>>(model, params, options);
  });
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

std::vector<Setting> Optimizer::settings() { return Access::state(*this).settings(); }

void Optimizer::restore_settings(const std::vector<Setting>& stored) {
  Access::state(*this).restore_settings(stored);
}

AdamW::AdamW(Fsdp& model, const AdamWOptions& options)
    : Optimizer(updater_for(Access::pointer(model), model.params(), options)) {}

AdamW::AdamW(const std::vector<Param>& params, const AdamWOptions& options)
    : Optimizer(updater_for(detail::owner_of(params, "an optimizer's"), params, options)) {}

AdamWOptions AdamW::options(const Param& param) const {
  return updater_of<AdamWOptions>(*this).options_of(param);
}

void AdamW::edit_options(const Param& param, const std::function<void(AdamWOptions&)>& edit) {
  updater_of<AdamWOptions>(*this).edit_options(param, edit);
}

Sgd::Sgd(Fsdp& model, const SgdOptions& options)
    : Optimizer(updater_for(Access::pointer(model), model.params(), options)) {}

Sgd::Sgd(const std::vector<Param>& params, const SgdOptions& options)
    : Optimizer(updater_for(detail::owner_of(params, "an optimizer's"), params, options)) {}

SgdOptions Sgd::options(const Param& param) const {
  return updater_of<SgdOptions>(*this).options_of(param);
}

void Sgd::edit_options(const Param& param, const std::function<void(SgdOptions&)>& edit) {
  updater_of<SgdOptions>(*this).edit_options(param, edit);
}

}  // namespace meshard
