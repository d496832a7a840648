#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "device/cuda/check.hpp"
#include "meshard/view.hpp"

namespace meshard::test {

inline void copy_and_wait(void* to, const void* from, std::size_t bytes) {
  detail::check_cuda(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, nullptr), "a copy");
  detail::check_cuda(cudaDeviceSynchronize(), "cudaDeviceSynchronize");
}

/// A copy of host elements on the GPU, between guard bytes, and as misaligned as the original as
/// far as the dtype allows. At its end it copies the elements back, if they can be written.
class Mirror {
 public:
  explicit Mirror(ConstView original) : original_(original) {
    const std::size_t shift = reinterpret_cast<std::uintptr_t>(original.data()) % kMargin;
    begin_ = kMargin + shift - (shift % size_of(original.dtype()));
    bytes_.assign(begin_ + original.bytes() + kMargin, kGuard);
    std::copy_n(static_cast<const std::byte*>(original.data()), original.bytes(), &bytes_[begin_]);
    detail::check_cuda(cudaMalloc(&memory_, bytes_.size()), "cudaMalloc");
    copy_and_wait(memory_, bytes_.data(), bytes_.size());
  }

  explicit Mirror(View original) : Mirror(ConstView(original)) { written_ = original.data(); }

  Mirror(const Mirror&) = delete;
  Mirror& operator=(const Mirror&) = delete;

  ~Mirror() {
    std::vector<std::byte> now(bytes_.size());
    EXPECT_NO_THROW(copy_and_wait(now.data(), memory_, now.size()));
    if (written_ != nullptr) {
      std::copy_n(&now[begin_], original_.bytes(), static_cast<std::byte*>(written_));
      std::copy_n(&now[begin_], original_.bytes(), &bytes_[begin_]);
    }
    EXPECT_TRUE(now == bytes_) << "a kernel wrote to its input, or out of bounds";
    EXPECT_EQ(cudaFree(memory_), cudaSuccess);
  }

  [[nodiscard]] View view() const {
    return {static_cast<std::byte*>(memory_) + begin_, original_.count(), original_.dtype(),
            Device::cuda};
  }

 private:
  static constexpr std::size_t kMargin = 64;
  static constexpr std::byte kGuard{0xC3};

  ConstView original_;
  void* written_ = nullptr;
  std::size_t begin_ = 0;
  std::vector<std::byte> bytes_;
  void* memory_ = nullptr;
};

}  // namespace meshard::test
