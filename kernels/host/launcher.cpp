#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "device/host/host_stream.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"

namespace meshard::kernels {
namespace {

// A poll holds the engine's lock, so an enqueued kernel runs in pieces of this many elements.
constexpr std::size_t kPiece = std::size_t{64} * 1024;

template <class Body>
class KernelTask final : public detail::Task {
 public:
  KernelTask(std::size_t count, Body body) : count_(count), body_(body) {}

  detail::Progress poll(detail::Poller /*poller*/) override {
    const std::size_t piece = std::min(kPiece, count_ - done_);
    body_(done_, piece);
    done_ += piece;
    return done_ == count_ ? detail::Progress::done : detail::Progress::advanced;
  }

 private:
  std::size_t count_;
  std::size_t done_ = 0;
  Body body_;
};

/// Calls body(offset, count) over pieces that make up `count` elements.
template <class Body>
void launch(detail::DeviceStream& stream, std::size_t count, Body body) {
  if (count == 0) return;
  detail::HostStream& host_stream = detail::HostStream::of(stream);
  if (host_stream.is_caller()) {
    // This is compute, not waiting: it takes no lock, and communication goes on beside it.
    body(0, count);
  } else {
    host_stream.submit(KernelTask<Body>(count, body));
  }
}

/// Calls body(offset, count, segment) over pieces that make up the segments of `count` elements.
template <class Body>
void launch_on_segments(detail::DeviceStream& stream, std::size_t count, ConstView table,
                        Body body) {
  const std::span segments(static_cast<const Segment*>(table.data()),
                           table.count() / kWordsPerSegment);
  launch(stream, count, [=](std::size_t offset, std::size_t piece) {
    for (const Segment& segment : segments) {
      const std::size_t begin = std::max<std::size_t>(segment.begin, offset);
      const std::size_t end = std::min<std::size_t>(segment.begin + segment.count, offset + piece);
      if (begin < end) body(begin, end - begin, segment);
    }
  });
}

class HostLauncher final : public Launcher {
 public:
  void cast(Stream& stream, ConstView input, View output) const override {
    launch(stream, input.count(), [=](std::size_t offset, std::size_t count) {
      host::cast(input.slice(offset, count), output.slice(offset, count),
                 host::stores_for(output.bytes()));
    });
  }

  void zero(Stream& stream, View output) const override {
    launch(stream, output.count(), [=](std::size_t offset, std::size_t count) {
      const View piece = output.slice(offset, count);
      std::memset(piece.data(), 0, piece.bytes());
    });
  }

  void copy_boxes(Stream& stream, ConstView input, View output, const BoxTable& table,
                  std::size_t round) const override {
    std::size_t all = 0;
    for (const BoxTable::Entry& entry : table.entries) all += entry.count_in(round);
    // What is packed is read again at once.
    const host::Stores stores = table.packed == BoxTable::Packed::output
                                    ? host::Stores::cached
                                    : host::stores_for(output.bytes());
    launch(stream, all, [=, &table](std::size_t offset, std::size_t count) {
      std::size_t before = 0;
      table.for_each_piece(round, [&](BoxCopy piece) {
        const std::size_t begin = std::max(before, offset);
        const std::size_t end = std::min(before + piece.count, offset + count);
        piece.begin += begin - before;
        before += std::exchange(piece.count, end - begin);
        if (begin < end) host::copy_box(input, output, piece, stores);
      });
    });
  }

  void fill_random(Stream& stream, View output, const BoxCopy& box,
                   const RandomFill& fill) const override {
    launch(stream, box.count, [=](std::size_t offset, std::size_t count) {
      BoxCopy piece = box;
      piece.begin += offset;
      piece.count = count;
      host::fill_random(output, piece, fill);
    });
  }

  void sum_squares(Stream& stream, ConstView values, ConstView segments,
                   View workspace) const override {
    zero(stream, workspace.slice(0, 1));
    launch_on_segments(stream, values.count(), segments,
                       [=](std::size_t offset, std::size_t count, const Segment& /*segment*/) {
                         workspace.as<double>()[0] +=
                             host::sum_of_squares(values.slice(offset, count));
                       });
  }

  void clip(Stream& stream, View values, ConstView segments, ConstView squared_norm,
            double max_norm) const override {
    launch_on_segments(stream, values.count(), segments,
                       [=](std::size_t offset, std::size_t count, const Segment& /*segment*/) {
                         const double norm = std::sqrt(squared_norm.as<double>()[0]);
                         const double factor = max_norm / (norm + 1e-6);
                         if (std::isfinite(norm) && factor < 1) {
                           host::scale(values.slice(offset, count), static_cast<float>(factor));
                         }
                       });
  }

  void adamw(Stream& stream, const AdamWTensors& tensors, ConstView segments,
             const AdamWStep& step) const override {
    launch_on_segments(stream, tensors.value.count(), segments,
                       [=](std::size_t offset, std::size_t count, const Segment& segment) {
                         AdamWStep own = step;
                         if (segment.decays == 0) own.decay = 1;
                         host::adamw({.value = tensors.value.slice(offset, count),
                                      .grad = tensors.grad.slice(offset, count),
                                      .mean = tensors.mean.slice(offset, count),
                                      .variance = tensors.variance.slice(offset, count)},
                                     own);
                       });
  }
};

}  // namespace

const Launcher& host_launcher() {
  static constexpr HostLauncher kLauncher;
  return kLauncher;
}

}  // namespace meshard::kernels
