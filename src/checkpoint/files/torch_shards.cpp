#include "checkpoint/files/torch_shards.hpp"

#include <algorithm>
#include <map>
#include <set>

#include "checkpoint/files/file.hpp"
#include "core/arithmetic.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

constexpr std::uint64_t kPrime = (std::uint64_t{1} << 61) - 1;

/// The signed sum of a hash of the box's corners. Inner corners cancel, so boxes fill a shape
/// exactly if theirs add up to its own: a test in linear time that errs once in 2^58.
std::uint64_t corner_sum(const std::vector<std::int64_t>& corner, const Shape& shape) {
  __extension__ unsigned __int128 product = 1;
  for (std::size_t dim = 0; dim < shape.size(); ++dim) {
    const auto hash = [&](std::int64_t place) { return mix(mix(mix(dim, place), 1), 2) % kPrime; };
    product = product * (hash(corner[dim] + shape[dim]) + kPrime - hash(corner[dim])) % kPrime;
  }
  return static_cast<std::uint64_t>(product);
}

void add_piece(StoredTensor& whole, StoredTensor piece, const std::string& name) {
  if (whole.pieces.empty()) {
    whole = piece;
    whole.bytes = 0;
    whole.corner.assign(piece.shape.size(), 0);
  }
  if (piece.dtype_name != whole.dtype_name || piece.shape.size() != whole.shape.size()) {
    fail(ErrorCode::bad_file, "{} holds \"{}\" as {} [{}], but {} as {} [{}]", piece.file, name,
         piece.dtype_name, join(piece.shape), whole.file, whole.dtype_name,
         join(whole.pieces[0].shape));
  }
  piece.corner.resize(piece.shape.size());
  for (std::size_t dim = 0; dim < piece.shape.size(); ++dim) {
    if (piece.corner[dim] > static_cast<std::int64_t>(kMaxCount) - piece.shape[dim]) {
      fail(ErrorCode::bad_file, "{} puts \"{}\" at [{}], further than any tensor reaches",
           piece.file, name, join(piece.corner));
    }
    whole.shape[dim] = std::max(whole.shape[dim], piece.corner[dim] + piece.shape[dim]);
  }
  whole.bytes += piece.bytes;
  whole.pieces.push_back(static_cast<const StoredArray&>(piece));
}

/// Every rank reads both pieces, but PyTorch's own planner saves each box only once.
bool are_equal(const StoredArray& first, const StoredArray& second, const StoredTensor& whole) {
  constexpr std::size_t kStride = std::size_t{1} << 20;
  const std::size_t bytes = whole.dtype ? element_count(first.shape) * size_of(*whole.dtype) : 0;
  const File one(first.file);
  const File other(second.file);
  for (std::size_t done = 0; done < bytes; done += kStride) {
    const std::size_t count = std::min(kStride, bytes - done);
    if (one.read_text(first.begin + done, count) != other.read_text(second.begin + done, count))
      return false;
  }
  return true;
}

void check_cover(StoredTensor& whole, const std::string& name, const std::string& origin) {
  // Replicas may each have saved the same box.
  std::map<std::pair<std::vector<std::int64_t>, Shape>, StoredArray> seen;
  std::erase_if(whole.pieces, [&](const StoredArray& piece) {
    const auto [first, is_new] = seen.try_emplace({piece.corner, piece.shape}, piece);
    if (!is_new && !are_equal(piece, first->second, whole)) {
      fail(
          ErrorCode::bad_file,
          "{} and {} hold different values for one piece of \"{}\"; they come from different saves",
          first->second.file, piece.file, name);
    }
    return !is_new;
  });
  std::uint64_t sum = 0;
  double missing = 1;
  for (const std::int64_t size : whole.shape) missing *= static_cast<double>(size);
  const bool is_countable = missing <= static_cast<double>(kMaxCount);
  for (const StoredArray& piece : whole.pieces) {
    sum = (sum + corner_sum(piece.corner, piece.shape)) % kPrime;
    missing -= static_cast<double>(element_count(piece.shape));
  }
  if (!is_countable || missing != 0 || sum != corner_sum(whole.corner, whole.shape)) {
    fail(ErrorCode::bad_file, "{}: the pieces of \"{}\" {} its shape [{}]; {}", origin, name,
         missing > 0 ? "do not cover" : "overlap in", join(whole.shape),
         missing > 0 ? "a shard's file is missing" : "they come from different saves");
  }
  if (whole.dtype) whole.bytes = element_count(whole.shape) * size_of(*whole.dtype);
}

}  // namespace

bool is_torch_shard(std::string_view file_name) {
  return file_name.starts_with("shard-") && file_name.ends_with(".safetensors");
}

StoredTensors join_pieces(std::vector<StoredTensors> files, const std::string& origin) {
  StoredTensors wholes;
  for (StoredTensors& pieces : files) {
    for (auto& [name, piece] : pieces) add_piece(wholes[name], std::move(piece), name);
  }
  for (auto& [name, whole] : wholes) check_cover(whole, name, origin);
  return wholes;
}

}  // namespace meshard::detail
