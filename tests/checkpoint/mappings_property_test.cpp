// Random mappings on random layouts, against a reference that moves whole arrays.

#include "checkpoint/drawn_tensor.hpp"
#include "checkpoint/model_files.hpp"

namespace meshard::test {
namespace {

/// The elements of one index of `dim`, for one index of the dimensions before it.
std::int64_t inner_count(const Shape& shape, std::size_t dim) {
  return element_count(Shape(shape.begin() + static_cast<std::ptrdiff_t>(dim) + 1, shape.end()));
}

TensorValues interleaved(const std::vector<TensorValues>& parts, std::size_t dim,
                         std::int64_t groups, std::int64_t padding) {
  TensorValues joined = {"", parts[0].shape, parts[0].dtype, {}};
  const std::int64_t inner = inner_count(joined.shape, dim);
  const std::int64_t outer = element_count(joined.shape) / inner / joined.shape[dim];
  for (std::int64_t run = 0; run < outer * groups; ++run) {
    for (const TensorValues& part : parts) {
      const std::int64_t length = part.shape[dim] / groups * inner;
      const auto first = part.values.begin() + (run * length);
      joined.values.insert(joined.values.end(), first, first + length);
    }
    if ((run + 1) % groups == 0) joined.values.insert(joined.values.end(), padding * inner, 0);
  }
  joined.shape[dim] = std::ssize(joined.values) / outer / inner;
  return joined;
}

TensorValues with_last_two_swapped(const TensorValues& tensor) {
  if (tensor.shape.size() < 2) return tensor;
  TensorValues swapped = tensor;
  std::swap(swapped.shape.back(), swapped.shape[tensor.shape.size() - 2]);
  const std::int64_t rows = swapped.shape.back();
  const std::int64_t columns = tensor.shape.back();
  for (std::int64_t at = 0; at < std::ssize(tensor.values); ++at) {
    const std::int64_t inside = at % (rows * columns);
    swapped.values[at - inside + (inside % columns * rows) + (inside / columns)] =
        tensor.values[at];
  }
  return swapped;
}

/// A mapping, with the tensors on both of its sides.
struct DrawnMapping {
  DrawnMapping(std::mt19937_64& random, const std::string& name, bool splits, bool stacks) {
    Shape shape(1 + (random() % 3));
    for (std::int64_t& size : shape) size = 1 + static_cast<std::int64_t>(random() % 7);
    const std::size_t dim = random() % shape.size();
    mapping.dim = static_cast<int>(dim) - (random() % 2 == 0 ? 0 : static_cast<int>(shape.size()));
    mapping.groups = 1 + static_cast<std::int64_t>(random() % 3);
    mapping.transpose = random() % 2 == 0;
    mapping.sizes.resize(1 + (random() % 3));
    for (std::int64_t& size : mapping.sizes) size = 1 + static_cast<std::int64_t>(random() % 4);
    const auto padding = static_cast<std::int64_t>(splits ? 0 : random() % 3);

    TensorValues single;
    std::vector<TensorValues> parts;
    const int slices = stacks ? 1 + static_cast<int>(random() % 3) : 1;
    for (int slice = 0; slice < slices; ++slice) {
      std::vector some = draw_parts(random, name + "." + std::to_string(slice), shape, dim);
      const Values before = std::move(single.values);
      single = interleaved(some, dim, mapping.groups, padding);
      if (padding > 0) mapping.unpadded_size = single.shape[dim] - padding;
      for (TensorValues& stored : splits ? std::span(&single, 1) : std::span(some)) {
        if (mapping.transpose) stored = with_last_two_swapped(stored);
      }
      single.values.insert(single.values.begin(), before.begin(), before.end());
      parts.insert(parts.end(), some.begin(), some.end());
    }
    if (stacks) single.shape.insert(single.shape.begin(), slices);
    single.name = name + ".single";
    mapping.state = {single.name};
    for (std::size_t part = 0; part < mapping.sizes.size(); ++part)
      mapping.stored.push_back(name + (stacks ? ".{e}.p" : ".0.p") + std::to_string(part));
    in_state = {single};
    in_files = parts;
    if (!splits) return;
    std::swap(mapping.state, mapping.stored);
    std::swap(in_state, in_files);
  }

  /// Whole numbers that every float dtype holds.
  std::vector<TensorValues> draw_parts(std::mt19937_64& random, const std::string& name,
                                       Shape shape, std::size_t dim) const {
    std::vector<TensorValues> parts;
    const DType dtype = kFloatDTypes.at(random() % 4);
    for (const std::int64_t size : mapping.sizes) {
      shape[dim] = size * mapping.groups;
      Values values(element_count(shape));
      for (double& value : values) value = static_cast<double>(1 + (random() % 250));
      parts.push_back({name + ".p" + std::to_string(parts.size()), shape, dtype, values});
    }
    return parts;
  }

  Mapping mapping;
  std::vector<TensorValues> in_state;
  std::vector<TensorValues> in_files;
};

class RandomMappings : public WithModelFiles {
 protected:
  /// Loads into new tensors, on a new mesh, and checks them.
  void load_and_check(const std::filesystem::path& path, const LoadOptions& options) {
    state = StateDict(world);
    drawn.clear();
    const Grid grid = Grid::draw(random, size, random() % 2 == 0);
    const DType dtype = kFloatDTypes.at(random() % 4);
    for (const TensorValues& each : in_state) {
      const DistTensor& tensor =
          drawn.emplace_back(context, random, grid, each.shape, dtype).tensor;
      tensor.fill([](Index /*at*/) { return -1; });
      state.add("model", each.name, tensor);
    }
    load(state, path, options);
    const bool is_in_mesh = std::ranges::count(grid.ranks, rank) > 0;
    for (std::size_t index = 0; index < drawn.size(); ++index) {
      const Values values = values_of(drawn[index].tensor);
      EXPECT_TRUE(!is_in_mesh || values == in_state[index].values)
          << in_state[index].name << ": " << drawn[index].spread;
    }
  }

  void check_saved_files() const {
    const detail::StoredTensors stored = saved();
    EXPECT_EQ(stored.size(), in_files.size());
    for (const TensorValues& each : in_files) {
      EXPECT_EQ(stored.at(each.name).shape, each.shape) << each.name;
      EXPECT_EQ(values_of(stored.at(each.name)), each.values) << each.name;
    }
  }

  std::mt19937_64 random{test_seed() + 17};
  std::vector<TensorValues> in_state;
  std::vector<TensorValues> in_files;
  std::vector<Drawn> drawn;
};

TEST_F(RandomMappings, ALoadAppliesThemAndASaveUndoesThem) {
  for (int trial = 0; trial < (on_gpu() ? 2 : 4); ++trial) {
    std::vector<Mapping> mappings;
    in_state.clear();
    in_files.clear();
    for (const int kind : {0, 1, 2, 3}) {
      const DrawnMapping each(random, "m" + std::to_string(kind), kind % 2 == 1, kind >= 2);
      mappings.push_back(each.mapping);
      in_state.insert(in_state.end(), each.in_state.begin(), each.in_state.end());
      in_files.insert(in_files.end(), each.in_files.begin(), each.in_files.end());
    }
    load_and_check(file_of(in_files), {.mappings = mappings});

    SaveOptions options = {.block_bytes = std::size_t{256} << (random() % 4), .mappings = mappings};
    if (trial % 2 == 1) options.narrow = {{.dtype = DType::bf16}};
    random() % 2 == 0 ? save(state, folder / "c", options)
                      : save_async(state, folder / "c", options).wait();
    check_saved_files();
    load_and_check(folder / "c", {.verify_first = trial == 0, .mappings = mappings});
  }
}

}  // namespace
}  // namespace meshard::test
