#pragma once

#include <array>
#include <coroutine>
#include <cstddef>
#include <utility>
#include <vector>

namespace meshard::detail {

/// Something that other ranks must do before a coroutine can go on.
class WaitCondition {
 public:
  /// Does not block.
  virtual bool is_met() = 0;

  /// For a thread with nothing else to do, after `is_met` has said no. It may sleep for some
  /// milliseconds, if the peers will wake it.
  virtual void sleep() {}

  /// The context ranks that the condition still waits for.
  virtual std::vector<int> missing_ranks() = 0;

 protected:
  ~WaitCondition() = default;
};

/// `co_await Awaiter(condition)` suspends a coroutine until the condition is met.
struct Awaiter {
  Awaiter() = default;
  explicit Awaiter(WaitCondition& awaited) : condition(&awaited) {}

  [[nodiscard]] bool await_ready() const { return condition->is_met(); }
  void await_suspend(std::coroutine_handle<> coroutine) const;
  void await_resume() const noexcept {}

  WaitCondition* condition = nullptr;
};

/// The return type of the host's algorithms. They must never block, and as coroutines they still
/// read from top to bottom. A Coroutine starts when a CoroutineRunner resumes it or another
/// Coroutine awaits it.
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

/// `co_await kPause` returns to the polling thread, so that other work can advance.
inline constexpr std::suspend_always kPause;

/// Runs one Coroutine at a time, with those that it awaits. Their frames lie on a stack inside the
/// runner, so a call allocates nothing. One thread at a time may use it, though not always the same
/// thread.
class CoroutineRunner {
 public:
  CoroutineRunner() = default;
  CoroutineRunner(const CoroutineRunner&) = delete;
  CoroutineRunner& operator=(const CoroutineRunner&) = delete;
  ~CoroutineRunner() = default;

  [[nodiscard]] bool busy() const { return depth_ > 0; }

  /// Whether it is busy with a coroutine that has not thrown.
  [[nodiscard]] bool can_resume() const { return busy() && !awaiting_[depth_ - 1].done(); }

  /// `make` returns the Coroutine to run. It is called in here so that the frame lands on this
  /// runner's stack.
  template <class Make>
  void start(Make make) {
    const Activation activation(*this);
    root_ = make();
    push(root_.handle_);
  }

  /// The condition that must be met before the next `resume`, if any.
  [[nodiscard]] const Awaiter& awaited() const { return awaited_; }

  /// Whether `resume` may be called now. It does not block.
  [[nodiscard]] bool is_ready() const {
    return can_resume() && (awaited_.condition == nullptr || awaited_.condition->is_met());
  }

  /// Runs the coroutine until it suspends, and returns whether it has ended.
  bool resume();

  /// Destroys the coroutine at the point where it is suspended.
  void reset() noexcept;

 private:
  friend class Coroutine;
  friend struct Awaiter;

  /// Makes a runner the calling thread's active one for a while. A coroutine may drive a second
  /// runner, so the one before comes back afterwards.
  class Activation {
   public:
    explicit Activation(CoroutineRunner& runner);
    Activation(const Activation&) = delete;
    Activation& operator=(const Activation&) = delete;
    ~Activation();

   private:
    CoroutineRunner* before_;
  };

  void push(std::coroutine_handle<> handle) { awaiting_.at(depth_++) = handle; }

  alignas(std::max_align_t) std::array<std::byte, 12288> frames_{};
  std::size_t frames_end_ = 0;
  std::array<std::coroutine_handle<>, 10> awaiting_{};
  std::size_t depth_ = 0;
  Awaiter awaited_;
  Coroutine root_;
};

}  // namespace meshard::detail
