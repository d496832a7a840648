#include "kernels/launch.hpp"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "device/host/host_stream.hpp"
#include "kernels/host/kernels.hpp"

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

}  // namespace

void cast(detail::DeviceStream& stream, ConstView input, View output) {
  launch(stream, input.count(), [=](std::size_t offset, std::size_t count) {
    host::cast(input.slice(offset, count), output.slice(offset, count));
  });
}

void zero(detail::DeviceStream& stream, View output) {
  launch(stream, output.count(), [=](std::size_t offset, std::size_t count) {
    const View piece = output.slice(offset, count);
    std::memset(piece.data(), 0, piece.bytes());
  });
}

void add_squares(detail::DeviceStream& stream, ConstView input, View total) {
  launch(stream, input.count(), [=](std::size_t offset, std::size_t count) {
    total.as<double>()[0] += host::sum_of_squares(input.slice(offset, count));
  });
}

void clip(detail::DeviceStream& stream, View values, ConstView squared_norm, double max_norm) {
  launch(stream, values.count(), [=](std::size_t offset, std::size_t count) {
    const double norm = std::sqrt(squared_norm.as<double>()[0]);
    const double factor = max_norm / (norm + 1e-6);
    if (std::isfinite(norm) && factor < 1) {
      host::scale(values.slice(offset, count), static_cast<float>(factor));
    }
  });
}

void adamw(detail::DeviceStream& stream, const AdamWTensors& tensors, const AdamWStep& step) {
  launch(stream, tensors.value.count(), [=](std::size_t offset, std::size_t count) {
    host::adamw({.value = tensors.value.slice(offset, count),
                 .grad = tensors.grad.slice(offset, count),
                 .mean = tensors.mean.slice(offset, count),
                 .variance = tensors.variance.slice(offset, count)},
                step);
  });
}

}  // namespace meshard::kernels
