#include "checkpoint/metadata_exchange.hpp"

#include <numeric>
#include <set>

#include "checkpoint/files/checksum.hpp"
#include "comm/api/communicator.hpp"
#include "core/access.hpp"

namespace meshard::detail {
namespace {

View view_of(std::string& text) { return {text.data(), text.size(), DType::u8}; }

std::string room_for(const std::vector<std::size_t>& sizes) {
  std::string room(std::accumulate(sizes.begin(), sizes.end(), std::size_t{0}), '\0');
  return room;
}

MetadataByRank cut_up(std::string_view all, const std::vector<std::size_t>& sizes) {
  MetadataByRank by_rank;
  for (int rank = 0; rank < std::ssize(sizes); all.remove_prefix(sizes[rank++])) {
    if (sizes[rank] > 0) by_rank[rank] = all.substr(0, sizes[rank]);
  }
  return by_rank;
}

}  // namespace

MetadataByRank all_gather_distinct(const Group& group, const std::string& metadata) {
  constexpr std::string_view kListing = "listing a state's names";
  Bootstrap& setup = Access::state(group).bootstrap();
  const std::vector prints = setup.all_gather(kListing, checksum_of(metadata));
  std::vector<std::size_t> sizes = setup.all_gather(kListing, metadata.size());
  std::set<std::uint64_t> seen;
  for (std::size_t rank = 0; rank < sizes.size(); ++rank) {
    if (!seen.insert(prints[rank]).second) sizes[rank] = 0;
  }
  std::string all = room_for(sizes);
  group.all_gather_v({metadata.data(), sizes[group.rank()], DType::u8}, view_of(all), sizes);
  return cut_up(all, sizes);
}

MetadataByRank all_to_all_metadata(const Group& group, const MetadataByRank& outgoing) {
  std::vector<std::size_t> sent(group.size());
  std::string input;
  for (const auto& [rank, metadata] : outgoing) {
    sent[rank] = metadata.size();
    input += metadata;
  }
  std::vector<std::size_t> received(group.size());
  group.all_to_all(sent, received);
  std::string output = room_for(received);
  group.all_to_all_v(view_of(input), view_of(output), sent, received);
  return cut_up(output, received);
}

}  // namespace meshard::detail
