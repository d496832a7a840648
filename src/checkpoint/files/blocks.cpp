#include "checkpoint/files/blocks.hpp"

#include <algorithm>

#include "core/arithmetic.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

/// Calls body(offset in the file, bytes) for pieces that fit the cache.
template <class Body>
void in_strides(const Block& block, Segments segments, const Body& body) {
  std::uint64_t offset = block.begin;
  for (std::span<std::byte> rest : segments) {
    while (!rest.empty()) {
      const std::size_t bytes =
          std::min(rest.size(), Checksum::kStride - (offset % Checksum::kStride));
      body(offset, rest.first(bytes));
      offset += bytes;
      rest = rest.subspan(bytes);
    }
  }
}

}  // namespace

std::size_t BlockMap::add_file(std::string name, std::uint64_t bytes) {
  names_.push_back(std::move(name));
  sizes_.push_back(bytes);
  firsts_.push_back(firsts_.back() + ceil_div(bytes, block_bytes_));
  return sizes_.size() - 1;
}

Block BlockMap::block(std::size_t number) const {
  const std::size_t file = std::ranges::upper_bound(firsts_, number) - firsts_.begin() - 1;
  return block_at(file, (number - firsts_[file]) * block_bytes_);
}

Block BlockMap::block_at(std::size_t file, std::uint64_t offset) const {
  const std::uint64_t begin = round_down(offset, block_bytes_);
  return {.number = firsts_[file] + (offset / block_bytes_),
          .file = file,
          .begin = begin,
          .bytes = std::min(block_bytes_, sizes_[file] - begin)};
}

std::uint64_t BlockWriter::write(const std::string& name, const Block& block, Segments segments,
                                 const Inspector& inspect) {
  if (name != name_) finish();
  name_ = name;
  OpenFile& file = file_ ? *file_ : file_.emplace(folder_ / name, OpenFile::Mode::write);
  in_strides(block, segments, [&](std::uint64_t offset, std::span<std::byte> bytes) {
    checksum_.add(bytes);
    inspect(offset, bytes);
    file.write(offset, bytes);
  });
  file.start_writeback(block.begin, block.bytes);
  return checksum_.take();
}

void BlockWriter::finish() {
  if (file_) file_->sync_and_close();
  file_.reset();
}

void BlockReader::read(const std::string& path, const Block& block, Segments segments,
                       std::uint64_t checksum) {
  const File& file = file_ && file_->name() == path ? *file_ : file_.emplace(path);
  checksum_.take();
  in_strides(block, segments, [&](std::uint64_t offset, std::span<std::byte> bytes) {
    file.read(offset, bytes);
    checksum_.add(bytes);
  });
  if (checksum_.take() != checksum) {
    fail(ErrorCode::bad_file, "{} is damaged: its bytes {} to {} do not match their checksum", path,
         block.begin, block.begin + block.bytes - 1);
  }
}

}  // namespace meshard::detail
