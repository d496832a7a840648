#include "checkpoint/metadata_exchange.hpp"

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
  constexpr std::string_view kListing = "listing a state's names";
  Bootstrap& setup = Access::state(group).bootstrap();
  const Distinct distinct = decode_distinct(setup.all_reduce(
      kListing, "checksums",
      encode_distinct({{checksum_of(metadata), {group.rank(), std::ssize(metadata)}}}),
      [](std::string& left, std::string_view right) {
        left = encode_distinct(decode_distinct(left.append(right)));
      }));
  if (distinct.size() == 1)
    return metadata.empty() ? MetadataByRank() : MetadataByRank{{0, metadata}};

  std::vector<std::size_t> sizes(group.size());
  for (const auto& [checksum, first] : distinct) sizes[first.first] = first.second;
  const std::string all =
      setup.all_reduce(kListing, "texts", metadata.substr(0, sizes[group.rank()]),
                       [](std::string& left, std::string_view right) { left += right; });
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
