// The source that reads files.

#include <algorithm>

#include "checkpoint/shared_catalog.hpp"
#include "checkpoint/source.hpp"
#include "core/access.hpp"
#include "core/views.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

void swap_byte_order(View values) {
  const std::size_t width = size_of(as_real(values).dtype());
  auto* const bytes = static_cast<std::byte*>(values.data());
  for (std::size_t at = 0; at < values.bytes(); at += width)
    std::reverse(bytes + at, bytes + at + width);
}

/// The same memory, as a shard of the tensor whose dimensions are reversed.
LocalShard transposed(LocalShard shard) {
  if (shard.strides.empty()) shard.strides = strides_of(shard.box.shape);
  for (Shape* sizes : {&shard.box.offset, &shard.box.shape, &shard.strides})
    std::ranges::reverse(*sizes);
  if (are_dense(shard.box.shape, shard.strides)) shard.strides = {};
  return shard;
}

/// Reads a rank's own boxes, and nothing else but short gaps between their rows.
class BoxReader {
 public:
  static constexpr std::size_t kStepBytes = std::size_t{1} << 20;

  explicit BoxReader(Environment& environment) : copier_(environment) {}

  /// Reads up to kStepBytes of the shard, from element `first` on. Returns the number of elements.
  /// The shard of a column-major array must have been transposed.
  std::int64_t read(const StoredArray& array, DType dtype, const LocalShard& shard,
                    std::int64_t first) {
    const File& file = file_ && file_->name() == array.file ? *file_ : file_.emplace(array.file);
    const Shape shape =
        array.is_column_major ? Shape(array.shape.rbegin(), array.shape.rend()) : array.shape;
    const std::size_t element = size_of(dtype);
    const std::int64_t count = std::min<std::int64_t>(
        element_count(shard.box.shape) - first, static_cast<std::int64_t>(kStepBytes / element));
    const View values = shard.is_plain(dtype) ? shard.memory.slice(first, count)
                                              : View(bounce_.data(), count, dtype);
    std::span rest(static_cast<std::byte*>(values.data()), values.bytes());
    const std::uint64_t end =
        array.begin + ((flat_index_of(shape, shard.box, first + count - 1) + 1) * element);
    window_.clear();
    for_each_run(shape, shard.box, {first, count}, [&](FlatRange run) {
      const std::span into = rest.first(run.count * element);
      read_run(file, array.begin + (run.begin * element), into, end);
      rest = rest.subspan(into.size());
    });
    if (array.is_big_endian) swap_byte_order(values);
    if (!shard.is_plain(dtype)) copier_.write(shard, first, values);
    return count;
  }

  std::size_t bytes_read = 0;

 private:
  /// A system call for each short row would take longer than reading what lies between them.
  void read_run(const File& file, std::uint64_t offset, std::span<std::byte> into,
                std::uint64_t end) {
    if (into.size() >= kPage / 8) {
      file.read(offset, into);
      bytes_read += into.size();
      return;
    }
    if (window_.empty() || offset + into.size() > window_begin_ + window_.size()) {
      window_begin_ = offset;
      window_.resize(std::min<std::uint64_t>(end - offset, 2 * kPage));
      file.read(offset, window_);
      bytes_read += window_.size();
    }
    std::ranges::copy(std::span(window_).subspan(offset - window_begin_, into.size()),
                      into.begin());
  }

  Copier copier_;
  std::optional<File> file_;
  std::vector<std::byte> bounce_ = std::vector<std::byte>(kStepBytes);
  std::vector<std::byte> window_;
  std::uint64_t window_begin_ = 0;
};

class Files final : public Source {
 public:
  Files(Group group, Catalog catalog, bool show_progress)
      : group_(std::move(group)),
        folder_(std::move(catalog.folder)),
        manifest_(std::move(catalog.manifest)),
        is_part_(catalog.is_part),
        terminal_(show_progress && group_.rank() == 0 ? terminal() : nullptr) {
    sections = std::move(catalog.sections);
    version = manifest_ ? fmt::format("the manifest {:016x}", manifest_->checksum) : "no manifest";
  }

  std::size_t read(const Reading& reading) override {
    return manifest_ ? in_blocks(*manifest_, reading, move_blocks, "loading") : in_boxes(reading);
  }

  std::size_t verify(const Reading& reading) override {
    if (!manifest_) refuse("{} has no checksums, so it cannot be verified first", name);
    return in_blocks(*manifest_, reading, process_own_blocks, "verifying");
  }

  [[nodiscard]] StoredSettings settings() const override {
    return manifest_ && !is_part_ ? read_settings(folder_, *manifest_) : StoredSettings();
  }

 private:
  std::size_t in_blocks(const Manifest& manifest, const Reading& reading, decltype(move_blocks) run,
                        const char* label) {
    const auto listed = [&](const std::string& file) -> const Manifest::Listed& {
      return manifest.files.at(file.substr((folder_ / "").native().size()));
    };
    const BlockReading plan(group_, reading, manifest.block_bytes,
                            [&](const std::string& file) { return listed(file).bytes; });
    BlockReader reader;
    std::size_t bytes = 0;
    const auto step = [&](const Block& block, Segments segments) {
      const std::string& file = plan.blocks.names()[block.file];
      reader.read(file, block, segments,
                  listed(file).checksums[block.begin / manifest.block_bytes]);
      bytes += block.bytes;
    };
    ProgressLine progress(terminal_, label);
    run(plan.io_plan, step, progress);
    return bytes;
  }

  /// Without checksums, there is no reason to read more than one's own.
  std::size_t in_boxes(const Reading& reading) {
    std::vector<std::pair<const StoredArray*, DType>> arrays;
    std::vector<LocalShard> shards;
    for (const auto& [number, entry] : reading.targets) {
      const StoredTensor& stored = *reading.stored[number];
      const std::span<const StoredArray> whole(static_cast<const StoredArray*>(&stored), 1);
      for (const StoredArray& array : stored.pieces.empty() ? whole : stored.pieces) {
        add_local_shards(entry, arrays.size(), array.shape, array.corner, shards);
        arrays.emplace_back(&array, stored.dtype.value_or(DType::u8));
      }
    }
    for (LocalShard& shard : shards) {
      if (arrays[shard.array].first->is_column_major) shard = transposed(std::move(shard));
    }
    // So that each file is opened once, and read forwards.
    std::ranges::sort(shards, {}, [&](const LocalShard& shard) {
      const StoredArray& array = *arrays[shard.array].first;
      return std::tie(array.file, array.begin, shard.box.offset);
    });
    std::uint64_t all = 0;
    for (const LocalShard& shard : shards) {
      all += element_count(shard.box.shape) * size_of(arrays[shard.array].second);
    }

    Communicator& ranks = Access::state(group_);
    BoxReader reader(ranks.environment());
    ProgressLine progress(terminal_, "loading");
    std::uint64_t done = 0;
    auto shard = shards.begin();
    std::int64_t first = 0;
    // The ranks meet after each stretch, so no wait depends on the model's size.
    const auto read_stretch = [&] {
      for (const std::uint64_t stop = std::min(all, done + (128 * BoxReader::kStepBytes));
           done < stop;) {
        const auto& [array, dtype] = arrays[shard->array];
        const std::int64_t count = reader.read(*array, dtype, *shard, first);
        done += count * size_of(dtype);
        first = (first + count) % element_count(shard->box.shape);
        if (first == 0) ++shard;
      }
      progress.show(done, all);
    };
    do {
      ranks.bootstrap().all_or_none("reading a checkpoint", read_stretch);
    } while (!ranks.bootstrap().all("reading a checkpoint", done == all));
    return reader.bytes_read;
  }

  Group group_;
  std::filesystem::path folder_;
  std::optional<Manifest> manifest_;
  bool is_part_;
  std::FILE* terminal_;
};

}  // namespace

std::unique_ptr<Source> open_files(const Group& group, const std::filesystem::path& path,
                                   const std::vector<std::string>& sections, bool show_progress) {
  auto files =
      std::make_unique<Files>(group, read_catalog_together(group, path, sections), show_progress);
  files->name = path;
  return files;
}

}  // namespace meshard::detail
