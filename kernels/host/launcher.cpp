#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "core/views.hpp"
#include "device/host/host_stream.hpp"
#include "kernels/host/float_mode.hpp"
#include "kernels/host/kernels.hpp"
#include "kernels/launch.hpp"

namespace meshard::kernels {
namespace {

// An enqueued kernel runs in pieces of this many elements, so that other streams advance too.
constexpr std::size_t kPiece = std::size_t{64} * 1024;
static_assert(kPiece % kMostBlock == 0);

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
      const auto& [value, grad, mean, variance, place, first] = update.tensors;
      if (update.plan->action == UpdateAction::apply) {
        kernel({part(value), part(grad), part(mean), part(variance), place, first + offset},
               update.plan->step);
      } else if (update.plan->action == UpdateAction::zero_grad) {
        std::memset(part(grad).data(), 0, part(grad).bytes());
      }
    });
  }
}

/// For work that is too short to be divided.
template <class Body>
void launch_once(detail::DeviceStream& stream, Body body) {
  launch(stream, 1, [=](std::size_t /*offset*/, std::size_t /*count*/) { body(); });
}

template <class Rule>
void launch_plans(detail::DeviceStream& stream, std::span<const PlanRequest<Rule>> requests,
                  const Culprits* culprits) {
  for (const PlanRequest<Rule>& request : requests) {
    launch_once(stream, [=] {
      const host::StandardFloatMode mode;
      if (culprits->any() || *request.is_used == 0) {
        request.plan->action = culprits->any() ? UpdateAction::zero_grad : UpdateAction::leave;
      } else {
        StepCounts uncounted;
        *request.plan = {next_step(*request.rule, request.uses_moments,
                                   request.steps != nullptr ? *request.steps : uncounted)};
      }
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

  void quantize(Stream& stream, ConstView values, const Quantized& output) const override {
    launch(stream, values.count(), [=](std::size_t offset, std::size_t count) {
      host::quantize(values.slice(offset, count), output.slice(offset, count),
                     host::stores_for(output.codes.bytes()));
    });
  }

  void dequantize(Stream& stream, const Quantized& input, View values) const override {
    launch(stream, values.count(), [=](std::size_t offset, std::size_t count) {
      host::dequantize(input.slice(offset, count), values.slice(offset, count));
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

  void add_boxes(Stream& stream, ConstView input, View output,
                 const BoxTable& table) const override {
    for (const BoxTable::Entry& entry : table.entries)
      launch_once(stream, [=, &entry] { host::add_box(input, output, entry.all); });
  }

  void add_products(Stream& stream, const Products& terms, View words) const override {
    launch_once(stream,
                [=] { host::add_products(terms, words.as<std::int64_t>().first<kSumWords>()); });
  }

  void find_extreme(Stream& stream, ConstView values, const BoxCopy& box, Extreme extreme,
                    View found) const override {
    const std::span<std::uint64_t, kExtremeWords> words(static_cast<std::uint64_t*>(found.data()),
                                                        kExtremeWords);
    launch_once(stream, [=] { host::find_extreme(values, box, extreme, words); });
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

  void normalize(Stream& stream, View values, ConstView squares, double least_norm) const override {
    launch(stream, values.count(), [=](std::size_t offset, std::size_t count) {
      const double norm = std::max(std::sqrt(squares.as<double>()[0]), least_norm);
      host::scale(values.slice(offset, count), static_cast<float>(1 / norm));
    });
  }

  void add_distinct(Stream& stream, ConstView sums, std::size_t width, View total) const override {
    launch_once(stream, [=] {
      const host::StandardFloatMode mode;
      const std::span all = sums.as<double>();
      for (std::size_t index = 0; index < all.size(); ++index) {
        const auto is_same = [&](double earlier) { return is_same_sum(earlier, all[index]); };
        if (std::ranges::none_of(all.subspan(index - (index % width), index % width), is_same)) {
          total.as<double>()[0] += all[index];
        }
      }
    });
  }

  void upload(Stream& stream, ConstView from_host, View output) const override {
    const auto* from = static_cast<const std::byte*>(from_host.data());
    for (std::size_t done = 0; done < output.bytes(); done += sizeof(std::uint32_t)) {
      std::uint32_t word = 0;
      std::memcpy(&word, from + done, sizeof(word));
      launch_once(stream, [word, to = static_cast<std::byte*>(output.data()) + done] {
        std::memcpy(to, &word, sizeof(word));
      });
    }
  }

  void set_flags(Stream& stream, const std::vector<bool>& values, View flags) const override {
    for (std::size_t index = 0; index < values.size(); ++index) {
      launch_once(stream, [flag = &flags.as<std::int32_t>()[index], value = values[index]] {
        *flag = value ? 1 : 0;
      });
    }
  }

  void inspect(Stream& stream, std::span<const InspectedGrad> grads, std::int32_t* culprit,
               const double* norm) const override {
    for (const InspectedGrad& grad : grads) {
      launch(stream, grad.piece.count(), [=](std::size_t offset, std::size_t count) {
        const host::StandardFloatMode mode;
        if (norm != nullptr && std::isfinite(*norm)) return;
        const double largest = host::largest_magnitude(grad.piece.slice(offset, count));
        if (!std::isfinite(largest)) *culprit = std::max(*culprit, grad.id);
        if (grad.is_used != nullptr && largest != 0) *grad.is_used = 1;
      });
    }
  }

  void count_skip(Stream& stream, const Culprits* culprits, SkipCount* count) const override {
    launch_once(stream, [=] {
      if (culprits->any()) *count = {count->steps + 1, *culprits};
    });
  }

  void plan(Stream& stream, std::span<const PlanRequest<AdamWRule>> requests,
            const Culprits* culprits) const override {
    launch_plans(stream, requests, culprits);
  }

  void plan(Stream& stream, std::span<const PlanRequest<SgdRule>> requests,
            const Culprits* culprits) const override {
    launch_plans(stream, requests, culprits);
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
