#include "comm/algorithms/host/host_composer.hpp"

#include "comm/transports/shm/node_layout.hpp"
#include "core/fail.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard::detail {

HostComposer::HostComposer(const Members& members, std::size_t chunk_bytes, Step run_part,
                           Step compare)
    : Composer(members),
      chunk_bytes_(chunk_bytes),
      spans_nodes_(members.nodes.size() > 1),
      run_part_(std::move(run_part)),
      compare_(std::move(compare)),
      terms_(members.size()) {}

// On one node all rows should stay in the second-level cache. Between nodes a part must be long
// enough to fill the network. A row is never shorter than a piece that pays for its round.
std::size_t HostComposer::longest_row(std::size_t rows) const {
  const std::size_t all = (spans_nodes_ ? 256 : 4) * chunk_bytes_;
  return std::max(round_down(all / rows, kCacheLine), NodeLayout::least_piece_bytes(chunk_bytes_));
}

View HostComposer::scratch(std::size_t count, DType dtype) {
  const std::size_t bytes = (count * size_of(dtype)) + kCacheLine;
  try {
    if (memory_.size() < bytes) memory_.resize(bytes);
  } catch (const std::bad_alloc&) {
    fail(ErrorCode::out_of_memory, "there is no memory for {} bytes of scratch space", bytes);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(memory_.data());
  return {&memory_[round_up(address, kCacheLine) - address], count, dtype};
}

void HostComposer::reduce(const Terms& terms) {
  if (terms.rows == 1 && terms.factor == 1 && !terms.accumulate && !is_logical(terms.op)) {
    kernels::host::cast(terms.first, terms.output);
    return;
  }
  for (int row = 0; row < terms.rows; ++row)
    terms_[row] = static_cast<const std::byte*>(terms.first.data()) + (row * terms.first.bytes());
  kernels::host::reduce({.inputs = std::span(terms_).first(terms.rows),
                         .input_dtype = terms.first.dtype(),
                         .output = terms.output,
                         .factor = terms.factor,
                         .accumulate = terms.accumulate,
                         .op = terms.op});
}

void HostComposer::scan_rows(View all, std::size_t rows, Op op) {
  kernels::host::scan_rows(all, rows, op);
}

void HostComposer::fill_identity(View output, Op op) {
  kernels::host::fill(output, kernels::identity_of(op, output.dtype()));
}

}  // namespace meshard::detail
