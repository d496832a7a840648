#pragma once

#include <cstdint>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace meshard::kernels::host {

/// Rounds to nearest and keeps subnormals for its lifetime, with traps off. A program linked with
/// -ffast-math flushes subnormals in all its threads, which would change our results.
class StandardFloatMode {
 public:
  StandardFloatMode() : before_(read()) {
    if (standard(before_) != before_) write(standard(before_));
  }
  StandardFloatMode(const StandardFloatMode&) = delete;
  StandardFloatMode& operator=(const StandardFloatMode&) = delete;
  ~StandardFloatMode() {
    if (standard(before_) != before_) write(before_);
  }

 private:
#if defined(__x86_64__)
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
  // MXCSR: the low six bits are status, and 0x1F80 masks every trap.
  static std::uint64_t standard(std::uint64_t mode) { return (mode & 0x3F) | 0x1F80; }
#elif defined(__aarch64__)
  static std::uint64_t read() {
    std::uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(std::uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
  static std::uint64_t standard(std::uint64_t /*mode*/) { return 0; }
#else
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t /*mode*/) {}
  static std::uint64_t standard(std::uint64_t mode) { return mode; }
#endif

  std::uint64_t before_;
};

}  // namespace meshard::kernels::host
