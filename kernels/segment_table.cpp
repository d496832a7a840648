#include <algorithm>

#include "kernels/launch.hpp"

namespace meshard::kernels {

std::shared_ptr<detail::Allocation> make_table(detail::AnyDevice& device,
                                               std::vector<Segment> segments) {
  std::erase_if(segments, [](const Segment& segment) { return segment.count == 0; });
  std::sort(segments.begin(), segments.end(),
            [](const Segment& left, const Segment& right) { return left.begin < right.begin; });
  const ConstView words(segments.data(), segments.size() * kWordsPerSegment, DType::u64);
  std::shared_ptr<detail::Allocation> table = device.allocate(words.count(), DType::u64);
  detail::DeviceStream& stream = device.caller_stream();
  launcher_for(stream).cast(stream, words, table->view());
  stream.synchronize();
  return table;
}

}  // namespace meshard::kernels
