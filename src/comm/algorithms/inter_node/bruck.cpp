#include "comm/algorithms/inter_node/bruck.hpp"

#include <algorithm>
#include <cstring>

#include "kernels/host/kernels.hpp"

namespace meshard::detail {

Coroutine Bruck::run(ConstView input, View output, DType dtype, std::span<std::byte> memory) {
  const int size = members_.size();
  const int self = members_.self;
  const Slices slices = Slices::even(input.count() / size, input.count());
  const std::size_t longest = elements_in(memory.size() / 2 / size, dtype);
  for (std::size_t done = 0; done < slices.longest(); done += longest) {
    const std::size_t count = std::min(longest, slices.longest() - done);
    const std::size_t bytes = count * size_of(dtype);
    // The piece at index d still has to go d members forward, less the hops that it has made.
    const auto piece = [&](int index) { return View(&memory[index * bytes], count, dtype); };
    std::byte* const outgoing = &memory[size * bytes];
    std::byte* const incoming = outgoing + (size / 2 * bytes);
    for (int index = 0; index < size; ++index)
      kernels::host::cast(slices.of(input, (self + index) % size, done, count), piece(index));

    for (int bit = 1; bit < size; bit *= 2) {
      std::size_t packed = 0;
      for (int index = bit; index < size; index = (index + 1) | bit, packed += bytes)
        std::memcpy(outgoing + packed, piece(index).data(), bytes);
      messages_.receive({incoming, packed, DType::u8}, (self + size - bit) % size,
                        Traffic::to_owner);
      messages_.send({outgoing, packed, DType::u8}, (self + bit) % size, Traffic::to_owner);
      co_await messages_.finished();
      packed = 0;
      for (int index = bit; index < size; index = (index + 1) | bit, packed += bytes)
        std::memcpy(piece(index).data(), incoming + packed, bytes);
    }
    for (int index = 0; index < size; ++index)
      kernels::host::cast(piece(index),
                          slices.of(output, (self + size - index) % size, done, count));
  }
}

}  // namespace meshard::detail
