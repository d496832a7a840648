#pragma once

#include "kernels/random.hpp"
#include "meshard/fill.hpp"
#include "tensor/patch.hpp"

// Filling from a function, or with random numbers. What can be refused is apart from the filling,
// so that a rank without elements refuses it too.

namespace meshard::detail {

void check_filler(const RowFiller& filler, DType dtype);
kernels::RandomFill uniform_fill(DType dtype, std::uint64_t seed, double low, double high);
kernels::RandomFill normal_fill(DType dtype, std::uint64_t seed, double mean, double deviation);

void fill_patch(const Patch& patch, const RowFiller& filler);
void fill_patch(const Patch& patch, const kernels::RandomFill& fill);

}  // namespace meshard::detail
