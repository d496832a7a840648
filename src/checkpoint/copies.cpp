#include "checkpoint/copies.hpp"

#include "checkpoint/block_traffic.hpp"

namespace meshard::detail {

void check_copies(const Group& group, const Inventory& inventory) {
  BlockMap blocks(std::size_t{4} << 20);
  std::vector<PlacedArray> arrays;
  std::map<std::size_t, std::size_t> array_of;
  for (const auto& [number, replicas] : inventory.replicas_of_shared) {
    const Item& item = inventory.items[number];
    array_of[number] = blocks.add_file(item.name, item.bytes());
    arrays.push_back({array_of[number], 0, item.shape, item.dtype, item.name});
  }
  if (arrays.empty()) return;

  std::array<std::vector<std::uint64_t>, 2> sums;
  for (const std::size_t copy : {0, 1}) {
    std::vector<Holding> holdings;
    for (const Inventory::Own& own : inventory.own) {
      if (array_of.contains(own.item) &&
          inventory.replicas_of_shared.at(own.item)[copy] == own.entry.replica) {
        add_holdings(own.entry, array_of[own.item], {}, {}, holdings);
      }
    }
    sums[copy].resize(blocks.count());
    Checksum checksum;
    const auto step = [&](const Block& block, Segments segments) {
      for (const std::span<std::byte> segment : segments) checksum.add(segment);
      sums[copy][block.number] = checksum.take();
    };
    ProgressLine quiet(nullptr, {});
    move_blocks(Shares(group, blocks, arrays, holdings, Shares::Direction::to_blocks), step, quiet);
    group.all_reduce(sums[copy], sums[copy], {.op = Op::max});
  }
  const std::size_t same = std::ranges::mismatch(sums[0], sums[1]).in1 - sums[0].begin();
  if (same == blocks.count()) return;
  fail(ErrorCode::mismatch,
       "two meshes hold different values under the name \"{}\"; give each stage names of its own",
       blocks.names()[blocks.block(same).file]);
}

}  // namespace meshard::detail
