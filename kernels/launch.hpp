#pragma once

#include <span>

#include "device/device.hpp"
#include "kernels/box_copy.hpp"
#include "kernels/random.hpp"
#include "kernels/update.hpp"
#include "meshard/reduction.hpp"

namespace meshard::kernels {

/// The kernels of one kind of device, in stream order. Callers have checked the arguments.
/// Scalars that one kernel makes for another stay in device memory, so no step needs the host.
class Launcher {
 public:
  using Stream = detail::DeviceStream;

  /// One view may be the host's on any device, if the dtypes are equal.
  virtual void cast(Stream& stream, ConstView input, View output) const = 0;

  /// Adds the input to the output, which may have another float dtype.
  virtual void add(Stream& stream, ConstView input, View output) const = 0;

  virtual void zero(Stream& stream, View output) const = 0;

  /// Copies and casts a round's pieces, or zeroes them if the input is empty.
  /// On a host stream, the table must outlive the work.
  virtual void copy_boxes(Stream& stream, ConstView input, View output, const BoxTable& table,
                          std::size_t round) const = 0;

  /// The box's input offsets are the indices of its numbers. The output is of a float dtype.
  virtual void fill_random(Stream& stream, View output, const BoxCopy& box,
                           const RandomFill& fill) const = 0;

  // These take lists of f32, bf16 or f16 pieces, which need not outlive the call.

  /// Folds the pieces' sum of squares, or their largest magnitude, into the first of
  /// kNormWorkspace f64.
  virtual void measure(Stream& stream, std::span<const View> pieces, Norm kind,
                       View workspace) const = 0;

  /// Multiplies by min(1, max_norm / (norm + 1e-6)), for the norm that one f64 measures.
  /// A norm that is not finite leaves the pieces as they are.
  virtual void clip(Stream& stream, std::span<const View> pieces, ConstView measured, Norm kind,
                    double max_norm) const = 0;

  virtual void update(Stream& stream, std::span<const Update<AdamWStep>> updates) const = 0;
  virtual void update(Stream& stream, std::span<const Update<SgdStep>> updates) const = 0;

 protected:
  ~Launcher() = default;
};

const Launcher& host_launcher();
const Launcher& cuda_launcher();

inline const Launcher& launcher_for(const detail::DeviceStream& stream) {
  return stream.device() == Device::cuda ? cuda_launcher() : host_launcher();
}

}  // namespace meshard::kernels
