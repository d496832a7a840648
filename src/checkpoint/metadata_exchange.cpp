#include "checkpoint/metadata_exchange.hpp"

#include <numeric>

#include "checkpoint/files/checksum.hpp"
#include "comm/api/communicator.hpp"
#include "core/access.hpp"

namespace meshard::detail {
namespace {

/// For each different text: its checksum, the first rank that has it, and its size.
using Distinct = std::map<std::uint64_t, std::pair<std::int64_t, std::int64_t>>;

std::string encode_distinct(const Distinct& distinct) {
  ByteWriter out;
  for (const auto& [checksum, first] : distinct)
    out.put(checksum).number(first.first).number(first.second);
  return std::move(out.bytes);
}

/// Of equal texts, the earlier stays.
Distinct decode_distinct(std::string_view bytes) {
  Distinct distinct;
  for (ByteReader in(bytes); !in.at_end();) {
    const auto checksum = static_cast<std::uint64_t>(in.number());
    distinct.try_emplace(checksum, Distinct::mapped_type{in.number(), in.number()});
  }
  return distinct;
}

}  // namespace

MetadataByRank all_gather_distinct(const Group& group, const std::string& metadata) {
  const Distinct distinct = decode_distinct(Access::state(group).bootstrap().all_reduce(
      "listing a state's names", "checksums",
      encode_distinct({{checksum_of(metadata), {group.rank(), std::ssize(metadata)}}}),
      [](std::string& left, std::string_view right) {
        left = encode_distinct(decode_distinct(left.append(right)));
      }));
  if (distinct.size() == 1)
    return metadata.empty() ? MetadataByRank() : MetadataByRank{{0, metadata}};

  std::vector<std::size_t> sizes(group.size());
  for (const auto& [checksum, first] : distinct) sizes[first.first] = first.second;
  std::string all(std::accumulate(sizes.begin(), sizes.end(), std::size_t{0}), '\0');
  group.all_gather_v({metadata.data(), sizes[group.rank()], DType::u8},
                     {all.data(), all.size(), DType::u8}, sizes);
  MetadataByRank by_rank;
  std::string_view rest = all;
  for (int rank = 0; rank < group.size(); rest.remove_prefix(sizes[rank++])) {
    if (sizes[rank] > 0) by_rank[rank] = rest.substr(0, sizes[rank]);
  }
  return by_rank;
}

MetadataByRank all_to_all_metadata(const Group& group, const MetadataByRank& outgoing) {
  return Access::state(group).bootstrap().all_to_all("planning a checkpoint's traffic", outgoing);
}

}  // namespace meshard::detail
