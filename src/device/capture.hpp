#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <set>

namespace meshard::detail {

class DeviceStream;

/// What goes into a CUDA graph besides the GPU's work. A launch of the graph runs no host code of
/// the captured calls, so those that keep state on the host leave hooks here.
class Capture {
 public:
  /// Any of them may be empty. Hooks run in the order in which they were added.
  struct Hooks {
    /// At the end of the capture, while the stream is still captured. It may throw.
    std::function<void()> finish{};
    /// After the capture, also if that has failed. None of the captured work has run.
    std::function<void()> undo{};
    /// Before each launch. It throws if the graph no longer fits, and changes nothing.
    std::function<void()> check{};
    std::function<void()> before_launch{};
    std::function<void()> after_launch{};
  };

  Capture() = default;
  Capture(const Capture&) = delete;
  Capture& operator=(const Capture&) = delete;
  virtual ~Capture() = default;

  /// Where the capture began, and where the graph is launched.
  [[nodiscard]] virtual DeviceStream& stream() const = 0;

  void add(Hooks hooks) { hooks_.push_back(std::move(hooks)); }

  void run(std::function<void()> Hooks::* which) const {
    for (const Hooks& hooks : hooks_) {
      if (hooks.*which) (hooks.*which)();
    }
  }

  /// Keeps the object for as long as the graph lives.
  void keep(std::shared_ptr<const void> object) { kept_.insert(std::move(object)); }

  /// What `owner` keeps with the graph, or null. An owner has one type of State.
  template <class State>
  [[nodiscard]] State* find(const void* owner) const {
    const auto found = states_.find(owner);
    return found != states_.end() ? static_cast<State*>(found->second.get()) : nullptr;
  }

  /// The same, but the first call makes it.
  template <class State>
  State& state(const void* owner) {
    std::shared_ptr<void>& kept = states_[owner];
    if (!kept) kept = std::make_shared<State>();
    return *static_cast<State*>(kept.get());
  }

 private:
  std::set<std::shared_ptr<const void>, std::owner_less<>> kept_;
  std::map<const void*, std::shared_ptr<void>> states_;
  std::list<Hooks> hooks_;  ///< A hook may add another.
};

}  // namespace meshard::detail
