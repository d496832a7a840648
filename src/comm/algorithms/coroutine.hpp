#pragma once

#include <array>
#include <coroutine>
#include <cstddef>
#include <utility>
#include <vector>

namespace meshard::detail {

/// Something that other ranks must do before a routine can go on.
class WaitCondition {
 public:
  /// Does not block.
  virtual bool is_met() = 0;

  /// The context ranks that it still waits for.
  virtual std::vector<int> missing_ranks() = 0;

 protected:
  ~WaitCondition() = default;
};

/// `co_await` pauses a routine until the obstacle is passed.
struct Awaiter {
  Awaiter() = default;
  explicit Awaiter(WaitCondition& awaited) : condition(&awaited) {}

  [[nodiscard]] bool await_ready() const { return condition->is_met(); }
  void await_suspend(std::coroutine_handle<> routine) const;
  void await_resume() const noexcept {}

  WaitCondition* condition = nullptr;
};

/// A coroutine, so that an algorithm which must never block still reads top to bottom.
/// It starts when a Runner or another Routine awaits it. `co_await kPause` returns to the poller.
class [[nodiscard]] Coroutine {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language fixes the name.
    static void* operator new(std::size_t bytes);
    static void operator delete(void* frame) noexcept;

    Coroutine get_return_object() {
      return Coroutine(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    // NOLINTBEGIN(readability-convert-member-functions-to-static): called on an instance.
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() noexcept {}
    [[noreturn]] void unhandled_exception() { throw; }
  };

  Coroutine() = default;
  Coroutine(Coroutine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Coroutine& operator=(Coroutine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Coroutine() {
    if (handle_) handle_.destroy();
  }

  [[nodiscard]] bool await_ready() const noexcept { return false; }
  void await_suspend(std::coroutine_handle<> parent) const;
  void await_resume() const noexcept {}
  // NOLINTEND(readability-convert-member-functions-to-static)

 private:
  friend class CoroutineRunner;
  explicit Coroutine(std::coroutine_handle<> handle) : handle_(handle) {}

  std::coroutine_handle<> handle_;
};

inline constexpr std::suspend_always kPause;

/// Runs one Routine at a time, with those that it awaits. Their frames lie on a stack in here,
/// so a call allocates nothing.
class CoroutineRunner {
 public:
  CoroutineRunner() = default;
  CoroutineRunner(const CoroutineRunner&) = delete;
  CoroutineRunner& operator=(const CoroutineRunner&) = delete;
  ~CoroutineRunner() = default;

  [[nodiscard]] bool busy() const { return depth_ > 0; }

  /// `make` calls the coroutine.
  template <class Make>
  void start(Make make) {
    activate();
    root_ = make();
    push(root_.handle_);
  }

  /// What must be passed before the next resume, if anything.
  [[nodiscard]] const Awaiter& awaited() const { return awaited_; }

  /// Runs up to the next pause, and says whether the routine has ended.
  bool resume();

  /// Destroys the routine where it stands.
  void reset() noexcept;

 private:
  friend class Coroutine;
  friend struct Awaiter;

  void activate();
  void push(std::coroutine_handle<> handle) { awaiting_.at(depth_++) = handle; }

  alignas(std::max_align_t) std::array<std::byte, 8192> frames_{};
  std::size_t frames_end_ = 0;
  std::array<std::coroutine_handle<>, 6> awaiting_{};
  std::size_t depth_ = 0;
  Awaiter awaited_;
  Coroutine root_;
};

}  // namespace meshard::detail
