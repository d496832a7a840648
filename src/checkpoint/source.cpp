#include "checkpoint/source.hpp"

namespace meshard::detail {
namespace {

std::vector<PlacedArray> place_arrays(
    const Reading& reading, BlockMap& blocks,
    const std::function<std::uint64_t(const std::string&)>& bytes_of) {
  std::map<std::string_view, std::size_t> files;
  std::vector<PlacedArray> arrays;
  for (const StoredTensor* stored : reading.stored) {
    const auto [file, is_new] = files.try_emplace(stored->file);
    if (is_new) file->second = blocks.add_file(stored->file, bytes_of(stored->file));
    arrays.push_back(
        {file->second, stored->begin, stored->shape, stored->dtype.value_or(DType::u8)});
  }
  return arrays;
}

std::vector<LocalShard> local_shards_of(const Reading& reading) {
  std::vector<LocalShard> shards;
  for (const auto& [stored, entry] : reading.targets)
    add_local_shards(entry, stored, {}, {}, shards);
  return shards;
}

}  // namespace

BlockReading::BlockReading(const Group& group, const Reading& reading, std::uint64_t block_bytes,
                           const std::function<std::uint64_t(const std::string&)>& bytes_of,
                           std::optional<int> sole_reader)
    : blocks(block_bytes),
      arrays(place_arrays(reading, blocks, bytes_of)),
      shards(local_shards_of(reading)),
      io_plan(group, blocks, arrays, shards, IoPlan::Direction::from_blocks, sole_reader) {}

}  // namespace meshard::detail
