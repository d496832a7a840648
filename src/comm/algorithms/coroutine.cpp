#include "comm/algorithms/coroutine.hpp"

#include <new>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

// A frame's operator new must find the runner whose stack it allocates from.
thread_local CoroutineRunner* active_runner = nullptr;

/// Lies before each frame, so that freeing one needs no active runner.
struct alignas(std::max_align_t) FrameHeader {
  std::size_t* stack_end;
  std::size_t begin;
};

}  // namespace

void* Coroutine::promise_type::operator new(std::size_t bytes) {
  CoroutineRunner& runner = *active_runner;
  const std::size_t begin = runner.frames_end_;
  const std::size_t end = begin + sizeof(FrameHeader) + round_up(bytes, alignof(FrameHeader));
  if (end > runner.frames_.size()) throw std::bad_alloc();
  runner.frames_end_ = end;
  return new (&runner.frames_[begin]) FrameHeader{&runner.frames_end_, begin} + 1;
}

void Coroutine::promise_type::operator delete(void* frame) noexcept {
  const FrameHeader& header = static_cast<FrameHeader*>(frame)[-1];
  *header.stack_end = header.begin;
}

void Coroutine::await_suspend(std::coroutine_handle<> /*parent*/) const {
  active_runner->push(handle_);
}

void Awaiter::await_suspend(std::coroutine_handle<> /*coroutine*/) const {
  active_runner->awaited_ = *this;
}

CoroutineRunner::Activation::Activation(CoroutineRunner& runner)
    : before_(std::exchange(active_runner, &runner)) {}

CoroutineRunner::Activation::~Activation() { active_runner = before_; }

// A loop instead of symmetric transfer between coroutines, which grows the stack in unoptimised
// builds.
bool CoroutineRunner::resume() {
  const Activation activation(*this);
  awaited_ = {};
  while (busy()) {
    const std::size_t depth = depth_;
    const std::coroutine_handle<> innermost = awaiting_[depth - 1];
    innermost.resume();
    if (innermost.done()) {
      --depth_;
    } else if (depth_ == depth) {
      return false;
    }
  }
  reset();
  return true;
}

void CoroutineRunner::reset() noexcept {
  root_ = Coroutine();
  depth_ = 0;
  awaited_ = {};
}

}  // namespace meshard::detail
