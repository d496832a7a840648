#pragma once

#include <deque>

#include "checkpoint/files/catalog.hpp"
#include "checkpoint/helpers.hpp"

// What the tests of mappings and of narrowing share.

namespace meshard::test {

using Values = std::vector<double>;

/// `first`, `first` + 1, and so on.
inline TensorValues counting(const std::string& name, const Shape& shape, double first = 1) {
  TensorValues tensor = {name, shape, DType::f32, Values(element_count(shape))};
  for (double& value : tensor.values) value = first++;
  return tensor;
}

inline void assign(const DistTensor& tensor, const Values& values) {
  tensor.fill([&](Index at) {
    std::int64_t flat = 0;
    for (std::size_t dim = 0; dim < at.size(); ++dim) flat = (flat * tensor.shape()[dim]) + at[dim];
    return values[flat];
  });
}

inline Values values_of(const DistTensor& tensor) {
  Values whole(element_count(tensor.shape()));
  tensor.all_gather(whole);
  return whole;
}

/// Reads a stored tensor of floats without meshard's loader.
inline Values values_of(const detail::StoredTensor& stored) {
  const std::string bytes = read_file(stored.file).substr(stored.begin, stored.bytes);
  return read(
      ConstView(bytes.data(), element_count(stored.shape), stored.dtype.value_or(DType::u8)));
}

class WithModelFiles : public WithContext {
 protected:
  /// Adds a tensor that is cut along its last dimension, and holds -1.
  const DistTensor& add(const std::string& name, const Shape& shape, DType dtype = DType::f32,
                        const std::string& section = "model") {
    const Layout layout =
        shape.empty() ? Layout() : Layout({Shard(static_cast<int>(shape.size()) - 1)});
    const DistTensor& tensor = tensors_.emplace_back(mesh, shape, dtype, layout);
    tensor.fill([](Index /*at*/) { return -1; });
    state.add(section, name, tensor);
    return tensor;
  }

  /// Returns the path of a plain safetensors file with these tensors.
  std::filesystem::path file_of(const std::vector<TensorValues>& tensors) {
    folder.change([&](Scratch& own) { own.put("plain.safetensors", safetensors(tensors)); });
    return folder / "plain.safetensors";
  }

  [[nodiscard]] detail::StoredTensors saved(const std::string& section = "model") const {
    return detail::read_section(folder / "c", section);
  }

  SharedFolder folder;
  Mesh mesh{context, {{"dp", kRest}}};
  StateDict state{world};

 private:
  std::deque<DistTensor> tensors_;
};

}  // namespace meshard::test
