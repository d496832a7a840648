#pragma once

#include <chrono>
#include <functional>
#include <vector>

#include "meshard/meshard.hpp"

namespace meshard::bench {

using Milliseconds = std::chrono::duration<double, std::milli>;

/// What a step's passes do, alike for meshard and its peer, and the numbers that check them.
/// Those repeat along a rank's part of a parameter, and change from step to step.
class Workload {
 public:
  /// This rank is one of `data_size` whose gradients are averaged.
  Workload(const Context& context, DType dtype, int data_rank, int data_size);

  void next_step();

  /// A GPU's passes are done by the host too, on CUDA's default stream, once that is ready.
  void wait_for_device() const;

  /// For a piece that begins at `offset` in its part.
  void write_value(View piece, std::size_t offset) const;
  void check_grad(ConstView piece, std::size_t offset, float factor = 1);

  /// Inside passes. Only a thorough step reads all of a value, and the others its ends.
  void check_value(ConstView part, bool is_quantized = false);
  void write_grad(View part) const;
  void compute(bool backward) const;

  Milliseconds compute_time{};  ///< Of one unit, forward and backward.
  bool sleeps = false;
  bool is_thorough = false;
  std::size_t wrong = 0;

 private:
  void repeat(ConstView pattern, View into, std::size_t offset) const;
  /// `expected_for` takes the number that was written.
  void compare(ConstView view, std::size_t offset, const std::function<float(float)>& expected_for);

  int data_size_;
  bool on_gpu_;
  std::size_t block_;
  int step_ = 0;
  Buffer values_;
  Buffer grads_;
};

/// One implementation of the step.
class Stepper {
 public:
  Stepper() = default;
  Stepper(const Stepper&) = delete;
  Stepper& operator=(const Stepper&) = delete;
  virtual ~Stepper() = default;

  /// As an optimizer would: writes the shards, and zeroes their gradients.
  virtual void prepare() = 0;
  virtual void step() = 0;
  virtual void check() = 0;

  /// What the library says that it has allocated.
  [[nodiscard]] virtual std::size_t allocated() const { return 0; }

  /// Of the last step, in its passes.
  Milliseconds in_passes{};
};

}  // namespace meshard::bench
