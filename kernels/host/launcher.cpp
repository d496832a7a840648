#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/views.hpp"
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

template <class Step>
void launch_updates(detail::DeviceStream& stream, std::span<const Update<Step>> updates,
                    void (*kernel)(const UpdateTensors&, const Step&)) {
  for (const Update<Step>& update : updates) {
    launch(stream, update.tensors.value.count(), [=](std::size_t offset, std::size_t count) {
      const auto part = [&](View all) { return detail::clamp(all, offset, count); };
      const auto& [value, grad, mean, variance] = update.tensors;
      kernel({part(value), part(grad), part(mean), part(variance)}, update.step);
    });
  }
}

class HostLauncher final : public Launcher {
 public:
  void cast(Stream& stream, ConstView input, View output) const override {
    launch(stream, input.count(), [=](std::size_t offset, std::size_t count) {
      host::cast(input.slice(offset, count), output.slice(offset, count),
                 host::stores_for(output.bytes()));
    });
  }

  void add(Stream& stream, ConstView input, View output) const override {
    launch(stream, input.count(), [=](std::size_t offset, std::size_t count) {
      const void* term = input.slice(offset, count).data();
      host::reduce({.inputs = {&term, 1},
                    .input_dtype = input.dtype(),
                    .output = output.slice(offset, count),
                    .accumulate = true});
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

  void measure(Stream& stream, std::span<const View> pieces, Norm kind,
               View workspace) const override {
    double* const result = workspace.as<double>().data();
    for (const View piece : pieces) {
      launch(stream, piece.count(), [=](std::size_t offset, std::size_t count) {
        if (kind == Norm::two) {
          *result += host::sum_of_squares(piece.slice(offset, count));
        } else if (!std::isnan(*result)) {
          *result = std::max(host::largest_magnitude(piece.slice(offset, count)), *result);
        }
      });
    }
  }

  void clip(Stream& stream, std::span<const View> pieces, ConstView measured, Norm kind,
            double max_norm) const override {
    for (const View piece : pieces) {
      launch(stream, piece.count(), [=](std::size_t offset, std::size_t count) {
        const double measure = measured.as<double>()[0];
        const double norm = kind == Norm::two ? std::sqrt(measure) : measure;
        const double factor = max_norm / (norm + 1e-6);
        if (std::isfinite(norm) && factor < 1) {
          host::scale(piece.slice(offset, count), static_cast<float>(factor));
        }
      });
    }
  }

  void update(Stream& stream, std::span<const Update<AdamWStep>> updates) const override {
    launch_updates(stream, updates, host::adamw);
  }

  void update(Stream& stream, std::span<const Update<SgdStep>> updates) const override {
    launch_updates(stream, updates, host::sgd);
  }
};

}  // namespace

const Launcher& host_launcher() {
  static constexpr HostLauncher kLauncher;
  return kLauncher;
}

}  // namespace meshard::kernels
