#include "tensor/patch.hpp"

#include "kernels/launch.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

using Packed = kernels::BoxTable::Packed;

/// Between the patch and a dense array, which is the `packed` side.
kernels::BoxTable table_of(const Patch& patch, std::size_t step, Packed packed) {
  const std::vector dense = strides_of(patch.box.shape);
  const kernels::Placing flat = {0, dense};
  const kernels::Placing held = {0, patch.strides};
  const bool reads = packed == Packed::output;
  const auto all = kernels::BoxCopy::of(patch.box.shape, reads ? held : flat, reads ? flat : held);
  return {.entries = {{all, step}}, .packed = packed};
}

void in_rounds(const Patch& patch, Packed packed, const Patch::Run& run) {
  if (patch.count == 0) return;
  DeviceStream& stream = patch.stream();
  const kernels::Launcher& launcher = kernels::launcher_for(stream);
  const DType dtype = patch.memory.dtype();
  const std::size_t step =
      std::min<std::size_t>(patch.count, stream.device() == Device::host ? 4096 : 1 << 20);
  std::vector<std::byte> bytes(step * size_of(dtype));
  // Only where it must: on a GPU, allocating waits for the collectives that are pending.
  const std::shared_ptr stage =
      patch.is_dense() ? nullptr : patch.environment.device(stream.device()).allocate(step, dtype);
  const kernels::BoxTable table = table_of(patch, step, packed);
  for (std::size_t round = 0; round * step < patch.count; ++round) {
    const View on_host(bytes.data(), table.entries[0].count_in(round), dtype);
    const View dense = stage ? stage->view().slice(0, on_host.count())
                             : patch.memory.slice(round * step, on_host.count());
    if (packed == Packed::input) {
      run(round * step, on_host);
      launcher.cast(stream, on_host, dense);
      if (stage) launcher.copy_boxes(stream, dense, patch.memory, table, round);
    } else {
      if (stage) launcher.copy_boxes(stream, patch.memory, dense, table, round);
      launcher.cast(stream, dense, on_host);
    }
    stream.synchronize();
    if (packed == Packed::output) run(round * step, on_host);
  }
}

}  // namespace

void Patch::write(const Run& give) const { in_rounds(*this, Packed::input, give); }
void Patch::read(const Run& take) const { in_rounds(*this, Packed::output, take); }

void Patch::zero() const {
  if (count == 0) return;
  const kernels::BoxTable table = table_of(*this, count, Packed::input);
  kernels::launcher_for(stream()).copy_boxes(stream(), {}, memory, table, 0);
  stream().synchronize();
}

DeviceStream& Patch::stream() const {
  DeviceStream& caller = environment.device(memory.device()).caller_stream();
  caller.refuse_capture("writing or reading a tensor");
  return caller;
}

bool Patch::is_dense() const { return count == 0 || are_dense(box.shape, strides); }

}  // namespace meshard::detail
