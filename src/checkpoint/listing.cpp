// What a checkpoint holds, for a program that has yet to make its state.

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/metadata_exchange.hpp"
#include "checkpoint/rows.hpp"
#include "meshard/load.hpp"

namespace meshard {
namespace detail {
namespace {

constexpr std::string_view kListingTensors = "listing a checkpoint";

std::vector<TensorInfo> tensors_in(const Catalog& catalog) {
  std::vector<TensorInfo> all;
  for (const auto& [section, tensors] : catalog.sections) {
    for (const auto& [name, stored] : tensors) {
      all.push_back({section, name, stored.shape, stored.dtype, dtype_name_of(stored),
                     stored.is_alias, stored.shape.empty() ? 0 : stored.shape[0]});
    }
  }
  return all;
}

std::string encode_listing(const std::vector<TensorInfo>& all) {
  ByteWriter out;
  for (const TensorInfo& info : all) {
    out.text(info.section).text(info.name).numbers(info.shape).text(info.dtype_name);
    out.number(info.dtype ? static_cast<int>(*info.dtype) : -1).put(info.is_alias);
  }
  return std::move(out.bytes);
}

std::vector<TensorInfo> decode_listing(std::string_view bytes) {
  std::vector<TensorInfo> all;
  for (ByteReader in(bytes); !in.at_end();) {
    TensorInfo& info =
        all.emplace_back(TensorInfo{in.text(), in.text(), in.numbers(), {}, in.text()});
    if (const std::int64_t dtype = in.number(); dtype >= 0) info.dtype = static_cast<DType>(dtype);
    in.get(info.is_alias);
  }
  return all;
}

/// Collective. Only rank 0 has the catalog, with the counts of rows that ranks have saved.
void set_local_rows(const Group& group, const Catalog& catalog, std::vector<TensorInfo>& all) {
  MetadataByRank saved;
  for (std::size_t number = 0; number < all.size(); ++number) {
    TensorInfo& info = all[number];
    if (info.shape.empty()) continue;
    info.local_rows = even_part(info.shape[0], group.size(), group.rank()).count;
    if (group.rank() != 0) continue;
    const StoredTensor& stored = catalog.sections.at(info.section).at(info.name);
    if (!stored.row_counts) continue;
    const std::vector shares = shares_of(stored, group.size());
    for (int rank = 0; rank < group.size(); ++rank)
      saved[rank] += ByteWriter().put(number).number(shares[rank].count).bytes;
  }
  saved = all_to_all_metadata(group, saved);
  for (ByteReader in(saved[0]); !in.at_end();) {
    TensorInfo& info = all[in.number()];
    info.local_rows = in.number();
  }
}

}  // namespace
}  // namespace detail

std::vector<TensorInfo> list_tensors(const std::filesystem::path& path) {
  return detail::tensors_in(detail::read_catalog(path, {}));
}

std::vector<TensorInfo> list_tensors(const Group& group, const std::filesystem::path& path) {
  detail::Communicator& ranks = detail::Access::state(group);
  detail::Bootstrap& setup = ranks.bootstrap();
  ranks.finish_pending_operation();
  setup.agree(detail::kListingTensors, "the path " + path.string());
  detail::Catalog catalog;
  std::string encoded;
  setup.all_or_none(detail::kListingTensors, [&] {
    if (group.rank() != 0) return;
    catalog = detail::read_catalog(path, {});
    encoded = detail::encode_listing(detail::tensors_in(catalog));
    if (encoded.size() > detail::Bootstrap::kLongestBroadcast)
      detail::refuse("{} lists too many tensors: their names take over 1 GiB", path.string());
  });
  std::vector all = detail::decode_listing(setup.broadcast(detail::kListingTensors, encoded, 0));
  detail::set_local_rows(group, catalog, all);
  return all;
}

}  // namespace meshard
