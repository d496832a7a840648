#pragma once

#include <numeric>

#include "support/errors.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {

using Values = std::vector<double>;

inline Values count_up(std::size_t count) {
  Values values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

class Tensors : public WithContext {
 protected:
  /// An f32 tensor that holds 0, 1, 2, ...
  [[nodiscard]] static DistTensor counting(const Mesh& mesh, const Shape& shape,
                                           const Layout& layout) {
    DistTensor tensor(mesh, shape, DType::f32, layout);
    const Values whole = count_up(element_count(shape));
    tensor.scatter(whole, mesh.ranks()[0]);
    return tensor;
  }

  [[nodiscard]] static Values whole_of(const DistTensor& tensor) {
    Values whole(element_count(tensor.shape()));
    tensor.all_gather(whole);
    return whole;
  }

  Mesh line{context, {{"x", kRest}}};
};

}  // namespace meshard::test
