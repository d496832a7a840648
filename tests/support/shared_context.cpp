#include "comm/api/context_state.hpp"
#include "core/access.hpp"
#include "core/settings.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

class LastContext final : public testing::Environment {
 public:
  std::shared_ptr<Context> get(const ContextOptions& options) {
    std::string settings;
    for (const detail::SettingValue& each : detail::list_settings(options)) {
      settings += each.value + '\n';
    }
    int fits = context_ && settings == settings_ && is_healthy() ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &fits, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (fits == 0) {
      context_.reset();
      context_ = std::make_shared<Context>(MPI_COMM_WORLD, options);
      settings_ = settings;
    }
    return context_;
  }

  void TearDown() override { context_.reset(); }

 private:
  [[nodiscard]] bool is_healthy() const {
    const detail::RankState& rank = detail::Access::state(*context_).rank();
    return !rank.has_ended() && !rank.failure();
  }

  std::shared_ptr<Context> context_;
  std::string settings_;
};

// GoogleTest owns it, and tears it down before MPI ends.
auto* const kLastContext =
    static_cast<LastContext*>(testing::AddGlobalTestEnvironment(new LastContext()));

}  // namespace

std::shared_ptr<Context> context_for_test(const ContextOptions& options) {
  if (std::getenv("TEST_SHARE_CONTEXTS") != nullptr) return kLastContext->get(options);
  return std::make_shared<Context>(MPI_COMM_WORLD, options);
}

void end_shared_context() { kLastContext->TearDown(); }

}  // namespace meshard::test
