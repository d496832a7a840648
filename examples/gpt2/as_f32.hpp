#pragma once

#include <meshard/meshard.hpp>

#include <span>
#include <vector>

namespace gpt2 {

/// The CPU computes in f32, whatever dtype parameters and gradients travel in. This works on an
/// f32 view where it lies, and on any other through a copy, which lasts until the next call.
class AsF32 {
 public:
  const float* read(meshard::ConstView view) {
    if (view.dtype() == meshard::DType::f32) return view.as<float>().data();
    const std::span<float> copy = room_for(view);
    meshard::cast(view, copy);
    return copy.data();
  }

  /// Calls fill(float*), which writes every element.
  template <class Fill>
  void write(meshard::View view, Fill fill) {
    if (view.dtype() == meshard::DType::f32) return fill(view.as<float>().data());
    const std::span<float> copy = room_for(view);
    fill(copy.data());
    meshard::cast(copy, view);
  }

  /// Calls change(float*) on the present values.
  template <class Change>
  void update(meshard::View view, Change change) {
    read(view);
    write(view, change);
  }

 private:
  std::span<float> room_for(meshard::ConstView view) {
    if (copy_.size() < view.count()) copy_.resize(view.count());
    return {copy_.data(), view.count()};
  }

  std::vector<float> copy_;
};

}  // namespace gpt2
