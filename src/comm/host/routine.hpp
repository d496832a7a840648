#pragma once

#include <array>
#include <coroutine>
#include <cstddef>
#include <utility>
#include <vector>

namespace meshard::detail {

/// Something that other ranks must do before a routine can go on.
class Obstacle {
 public:
  /// Does not block.
  virtual bool passed() = 0;

  /// The context ranks that it still waits for.
  virtual std::vector<int> absent() = 0;

 protected:
  ~Obstacle() = default;
};

/// `co_await` pauses a routine until the obstacle is passed.
struct Until {
  Until() = default;
  explicit Until(Obstacle& awaited) : obstacle(&awaited) {}

  [[nodiscard]] bool await_ready() const { return obstacle->passed(); }
  void await_suspend(std::coroutine_handle<> routine) const;
  void await_resume() const noexcept {}

  Obstacle* obstacle = nullptr;
};

/// A coroutine, so that an algorithm which must never block still reads top to bottom.
/// It starts when a Runner or another Routine awaits it. `co_await kPause` returns to the poller.
class [[nodiscard]] Routine {
 public:
  struct promise_type {  // NOLINT(readability-identifier-naming): the language fixes the name.
    static void* operator new(std::size_t bytes);
    static void operator delete(void* frame) noexcept;

    Routine get_return_object() {
      return Routine(std::coroutine_handle<promise_type>::from_promise(*this));
    }
    // NOLINTBEGIN(readability-convert-member-functions-to-static): called on an instance.
    std::suspend_always initial_suspend() noexcept { return {}; }
    std::suspend_always final_suspend() noexcept { return {}; }
    void return_void() noexcept {}
    [[noreturn]] void unhandled_exception() { throw; }
  };

  Routine() = default;
  Routine(Routine&& other) noexcept : handle_(std::exchange(other.handle_, {})) {}
  Routine& operator=(Routine&& other) noexcept {
    std::swap(handle_, other.handle_);
    return *this;
  }
  ~Routine() {
    if (handle_) handle_.destroy();
  }

  [[nodiscard]] bool await_ready() const noexcept { return false; }
  void await_suspend(std::coroutine_handle<> parent) const;
  void await_resume() const noexcept {}
  // NOLINTEND(readability-convert-member-functions-to-static)

 private:
  friend class Runner;
  explicit Routine(std::coroutine_handle<> handle) : handle_(handle) {}

  std::coroutine_handle<> handle_;
};

inline constexpr std::suspend_always kPause;

/// Runs one Routine at a time, with those that it awaits. Their frames lie on a stack in here,
/// so a call allocates nothing.
class Runner {
 public:
  Runner() = default;
  Runner(const Runner&) = delete;
  Runner& operator=(const Runner&) = delete;
  ~Runner() = default;

  [[nodiscard]] bool busy() const { return depth_ > 0; }

  /// `make` calls the coroutine.
  template <class Make>
  void start(Make make) {
    activate();
    root_ = make();
    push(root_.handle_);
  }

  /// What must be passed before the next resume, if anything.
  [[nodiscard]] const Until& awaited() const { return awaited_; }

  /// Runs up to the next pause, and says whether the routine has ended.
  bool resume();

  /// Destroys the routine where it stands.
  void reset() noexcept;

 private:
  friend class Routine;
  friend struct Until;

  void activate();
  void push(std::coroutine_handle<> handle) { awaiting_.at(depth_++) = handle; }

  alignas(std::max_align_t) std::array<std::byte, 8192> frames_{};
  std::size_t frames_end_ = 0;
  std::array<std::coroutine_handle<>, 6> awaiting_{};
  std::size_t depth_ = 0;
  Until awaited_;
  Routine root_;
};

}  // namespace meshard::detail
