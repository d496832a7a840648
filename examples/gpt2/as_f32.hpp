#pragma once

#include <meshard/meshard.hpp>

#include <span>
#include <vector>

namespace gpt2 {

/// The CPU computes in f32, wherever parameters and gradients lie and whatever their dtype. This
/// works on an f32 view of host memory in place, and on any other through a copy, which lasts until
/// the next call.
class AsF32 {
 public:
  const float* read(meshard::ConstView view) {
    if (in_place(view)) return view.as<float>().data();
    const std::span<float> copy = room_for(view);
    if (view.device() != meshard::Device::host) {
      const meshard::View on_host = host_twin_of(view);
      meshard::cast(view, on_host);
      view = on_host;
    }
    meshard::cast(view, copy);
    return copy.data();
  }

  /// Calls fill(float*), which writes every element.
  template <class Fill>
  void write(meshard::View view, Fill fill) {
    if (in_place(view)) {
      fill(view.as<float>().data());
      return;
    }
    const std::span<float> copy = room_for(view);
    fill(copy.data());
    const meshard::View on_host =
        view.device() == meshard::Device::host ? view : host_twin_of(view);
    meshard::cast(copy, on_host);
    meshard::cast(on_host, view);
  }

  /// Calls change(float*) on the present values.
  template <class Change>
  void update(meshard::View view, Change change) {
    read(view);
    write(view, change);
  }

 private:
  static bool in_place(meshard::ConstView view) {
    return view.dtype() == meshard::DType::f32 && view.device() == meshard::Device::host;
  }

  // Between the host and a GPU, cast only copies.
  meshard::View host_twin_of(meshard::ConstView view) {
    if (twin_.size() < view.bytes()) twin_.resize(view.bytes());
    return {twin_.data(), view.count(), view.dtype()};
  }

  std::span<float> room_for(meshard::ConstView view) {
    if (copy_.size() < view.count()) copy_.resize(view.count());
    return {copy_.data(), view.count()};
  }

  std::vector<float> copy_;
  std::vector<std::byte> twin_;
};

}  // namespace gpt2
