#pragma once

#include <memory>
#include <vector>

#include "device/device.hpp"
#include "kernels/adamw_step.hpp"
#include "kernels/box_copy.hpp"
#include "kernels/random.hpp"
#include "kernels/segment.hpp"

namespace meshard::kernels {

/// The kernels of one kind of device, in stream order. Callers have checked the arguments.
/// Scalars that one kernel makes for another stay in device memory, so no step needs the host.
class Launcher {
 public:
  using Stream = detail::DeviceStream;

  /// One view may be the host's on any device, if the dtypes are equal.
  virtual void cast(Stream& stream, ConstView input, View output) const = 0;

  virtual void zero(Stream& stream, View output) const = 0;

  /// Copies and casts a round's pieces, or zeroes them if the input is empty.
  /// On a host stream, the table must outlive the work.
  virtual void copy_boxes(Stream& stream, ConstView input, View output, const BoxTable& table,
                          std::size_t round) const = 0;

  /// The box's input offsets are the indices of its numbers. The output is of a float dtype.
  virtual void fill_random(Stream& stream, View output, const BoxCopy& box,
                           const RandomFill& fill) const = 0;

  /// `workspace` holds kSquaresWorkspace f64.
  virtual void sum_squares(Stream& stream, ConstView values, ConstView segments,
                           View workspace) const = 0;

  /// Multiplies f32 `values` by min(1, max_norm / (norm + 1e-6)), where `squared_norm` is one f64.
  /// A norm that is not finite leaves them as they are.
  virtual void clip(Stream& stream, View values, ConstView segments, ConstView squared_norm,
                    double max_norm) const = 0;

  virtual void adamw(Stream& stream, const AdamWTensors& tensors, ConstView segments,
                     const AdamWStep& step) const = 0;

 protected:
  ~Launcher() = default;
};

const Launcher& host_launcher();
const Launcher& cuda_launcher();

inline const Launcher& launcher_for(const detail::DeviceStream& stream) {
  return stream.device() == Device::cuda ? cuda_launcher() : host_launcher();
}

/// Sorts the segments, and puts those that are not empty on the device. Blocks.
std::shared_ptr<detail::Allocation> make_table(detail::AnyDevice& device,
                                               std::vector<Segment> segments);

}  // namespace meshard::kernels
