#pragma once

#include <span>
#include <vector>

#include "device/device.hpp"
#include "kernels/box_copy.hpp"
#include "kernels/exact_terms.hpp"
#include "kernels/float8.hpp"
#include "kernels/grad_check.hpp"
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

  /// The values are f32, bf16 or f16, and as many as the codes.
  virtual void quantize(Stream& stream, ConstView values, const Quantized& output) const = 0;
  virtual void dequantize(Stream& stream, const Quantized& input, View values) const = 0;

  /// Copies and casts a round's pieces, or zeroes them if the input is empty.
  /// On a host stream, the table must outlive the work.
  virtual void copy_boxes(Stream& stream, ConstView input, View output, const BoxTable& table,
                          std::size_t round) const = 0;

  /// Adds each of the table's boxes to the output, whole and in their order. The views have one
  /// dtype.
  virtual void add_boxes(Stream& stream, ConstView input, View output,
                         const BoxTable& table) const = 0;

  /// Adds to i64 that hold one or more exact sums. Each term goes to any one of them.
  virtual void add_products(Stream& stream, const Products& terms, View words) const = 0;

  /// Searches the box's input. `found` holds kExtremeWords i64 of 0.
  virtual void find_extreme(Stream& stream, ConstView values, const BoxCopy& box, Extreme extreme,
                            View found) const = 0;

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

  /// Divides by the root of one f64, or by `least_norm` if that is more.
  virtual void normalize(Stream& stream, View values, ConstView squares,
                         double least_norm) const = 0;

  /// Adds rows of `width` f64 sums of squares to the total. A sum that its row has already given
  /// is left out.
  virtual void add_distinct(Stream& stream, ConstView sums, std::size_t width,
                            View total) const = 0;

  /// Copies a few of the host's bytes, in whole words of 4. They may change as soon as the call
  /// returns.
  virtual void upload(Stream& stream, ConstView from_host, View output) const = 0;

  /// Copies the host's flags, as i32 of 0 or 1. They may change as soon as the call returns.
  virtual void set_flags(Stream& stream, const std::vector<bool>& values, View flags) const = 0;

  /// Raises `culprit` to the highest id of a piece that is not finite. Given the f64 of a norm,
  /// it reads the pieces only if that is not finite.
  virtual void inspect(Stream& stream, std::span<const InspectedGrad> grads, std::int32_t* culprit,
                       const double* norm) const = 0;

  /// If there is a culprit, counts the step as skipped.
  virtual void count_skip(Stream& stream, const Culprits* culprits, SkipCount* count) const = 0;

  virtual void plan(Stream& stream, std::span<const PlanRequest<AdamWRule>> requests,
                    const Culprits* culprits) const = 0;
  virtual void plan(Stream& stream, std::span<const PlanRequest<SgdRule>> requests,
                    const Culprits* culprits) const = 0;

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
