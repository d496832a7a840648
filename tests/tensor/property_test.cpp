// Random redistributions against the reference. All ranks draw the same tensors from one seed, and
// each draws the strides of its own memory from another.

#include <algorithm>
#include <cstring>
#include <numeric>

#include "support/ranks.hpp"
#include "support/reference.hpp"
#include "support/spread.hpp"
#include "tensor/encoding.hpp"

namespace meshard::test {
namespace {

constexpr std::uint8_t kUntouched = 0x5B;

/// A tensor with storage of its own, or on memory with gaps and its dimensions in any order.
class Subject {
 public:
  Subject(const Context& context, const Mesh& mesh, const Spread& spread, DType dtype, bool wraps,
          std::mt19937_64& own_random)
      : dtype_(dtype) {
    const Shape part = spread.box(context.rank()).shape;
    std::vector<std::size_t> order(part.size());
    std::iota(order.rbegin(), order.rend(), 0);
    const bool has_gaps = wraps && own_random() % 3 != 0;
    if (has_gaps && own_random() % 4 == 0) std::ranges::shuffle(order, own_random);
    const auto gap = [&] { return static_cast<std::int64_t>(has_gaps ? own_random() % 3 : 0); };
    LocalArray array{.data = {}, .shape = part, .strides = Shape(part.size()), .first = gap()};
    std::int64_t reach = has_gaps && own_random() % 8 == 0 ? 2 : 1;
    for (const std::size_t dim : order) {
      array.strides[dim] = reach;
      reach *= part[dim] + gap();
    }
    if (mesh.contains(context.rank())) list_places(array);
    if (!wraps) {
      tensor = DistTensor(mesh, spread.shape, dtype, spread.layout);
      memory_ = tensor.storage();
      return;
    }
    buffer_ = context.allocate(array.first + reach + gap(), dtype);
    memory_ = array.data = buffer_;
    tensor = DistTensor::wrap(mesh, spread.shape, spread.layout, array);
  }

  /// No values leaves all elements as marks.
  void put(const std::vector<double>& values) const {
    std::vector<std::uint8_t> bytes(memory_.bytes(), kUntouched);
    for (std::size_t index = 0; index < values.size(); ++index) {
      encode(values[index], dtype_, &bytes[places_[index] * size_of(dtype_)]);
    }
    cast({bytes.data(), memory_.count(), dtype_}, memory_);
  }

  [[nodiscard]] std::vector<double> get() const {
    std::vector<std::uint8_t> bytes(memory_.bytes());
    cast(memory_, {bytes.data(), memory_.count(), dtype_});
    std::vector<double> values;
    for (const std::int64_t place : places_) {
      values.push_back(decode(&bytes[place * size_of(dtype_)], dtype_));
      std::memset(&bytes[place * size_of(dtype_)], kUntouched, size_of(dtype_));
    }
    EXPECT_EQ(std::ranges::count(bytes, kUntouched), std::ssize(bytes)) << "a gap was written";
    return values;
  }

  DistTensor tensor;

 private:
  void list_places(const LocalArray& array) {
    places_ = {array.first};
    for (std::size_t dim = 0; dim < array.shape.size(); ++dim) {
      std::vector<std::int64_t> longer;
      for (const std::int64_t before : places_) {
        for (int index = 0; index < array.shape[dim]; ++index) {
          longer.push_back(before + (index * array.strides[dim]));
        }
      }
      places_ = longer;
    }
  }

  DType dtype_;
  Buffer buffer_;
  View memory_;
  std::vector<std::int64_t> places_;
};

class RandomRedistributions : public Placed {
 protected:
  RandomRedistributions() {
    for (int index = 0; index < 4; ++index) {
      grids.push_back(Grid::draw(random, size, index < 3));
      meshes.emplace_back(context, grids.back().axes, MeshOptions{grids.back().ranks});
    }
  }

  std::pair<DType, DType> draw_dtypes(bool reduces) {
    if (random() % 2 == 0) return {kFloatDTypes[random() % 4], kFloatDTypes[random() % 4]};
    if (random() % 3 == 0) {
      return {random() % 2 == 0 ? DType::c64 : DType::c128,
              random() % 2 == 0 ? DType::c64 : DType::c128};
    }
    const DType plain = std::array{DType::u8, DType::i32, DType::u64, DType::i16,
                                   DType::f8_e4m3}[random() % (reduces ? 3 : 5)];
    return {plain, plain};
  }

  /// Not by the library that is tested.
  [[nodiscard]] Parts of_all_ranks(const std::vector<double>& own, const Spread& spread) const {
    std::vector<int> counts(size);
    std::vector<int> starts(size + 1);
    for (int each = 0; each < size; ++each) {
      counts[each] = static_cast<int>(spread.elements(each).size());
      starts[each + 1] = starts[each] + counts[each];
    }
    std::vector<double> all(starts[size]);
    MPI_Allgatherv(own.data(), counts[rank], MPI_DOUBLE, all.data(), counts.data(), starts.data(),
                   MPI_DOUBLE, MPI_COMM_WORLD);
    Parts parts(size);
    for (int each = 0; each < size; ++each) {
      parts[each].assign(all.begin() + starts[each], all.begin() + starts[each + 1]);
    }
    return parts;
  }

  void expect_least_traffic(const Redistribution& plan, const Spread& from, const Spread& to,
                            std::size_t element) const {
    std::array<std::uint64_t, 2> bytes = {plan.bytes_sent(), plan.bytes_received()};
    MPI_Allreduce(MPI_IN_PLACE, bytes.data(), 2, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    const Traffic least = least_traffic(from, to);
    EXPECT_EQ(bytes[0], bytes[1]);
    if (least.is_exact && element > 0) {
      EXPECT_EQ(bytes[0], least.elements * element);
    }
    if (from.coordinate(rank, "a") >= 0) {
      EXPECT_EQ(plan.kind() == TransferKind::local, least.elements == 0);
    }
  }

  void try_one() {
    const std::size_t first = random() % grids.size();
    const std::size_t second = random() % 3 == 0 ? random() % grids.size() : first;
    const Shape shape = draw_shape(random, random() % 8 == 0 ? 3000 : 100);
    const bool reduces = random() % 2 == 0;
    const auto [from_dtype, to_dtype] = draw_dtypes(reduces);
    std::vector<Op> ops = {Op::sum, Op::sum, Op::avg, Op::min, Op::max};
    if (is_complex(from_dtype)) ops.resize(3);
    if (!is_complex(from_dtype) && !is_castable_float(from_dtype)) std::erase(ops, Op::avg);
    if (!reduces) ops.clear();
    const Spread from = Spread::draw(random, grids[first], shape, ops);
    const Spread to = Spread::draw(random, grids[second], shape, ops,
                                   first == second && random() % 2 == 0 ? &from : nullptr);
    RedistributionOptions options{.order = static_cast<SumOrder>(random() % 3)};
    if (random() % 2 == 0)
      options.scratch_bytes = 1 + (element_count(shape) * (1 + (random() % 8)));
    SCOPED_TRACE(testing::Message()
                 << name_of(from_dtype) << " " << from << " to " << name_of(to_dtype) << " " << to
                 << ", scratch " << options.scratch_bytes.value_or(0));

    const Subject source(context, meshes[first], from, from_dtype, random() % 2 == 0, own_random);
    const Subject target(context, meshes[second], to, to_dtype, random() % 2 == 0, own_random);
    EXPECT_EQ(target.tensor.box(), to.box(rank));
    const Redistribution plan(source.tensor, target.tensor, options);
    EXPECT_LE(plan.scratch_bytes(), options.scratch_bytes.value_or(32 << 20) + 1024 +
                                        (64 * static_cast<std::size_t>(size)));
    // A rank of neither mesh does not know the move.
    int casts_first = on_gpu() && (plan.kind() == TransferKind::all_gather ||
                                   plan.kind() == TransferKind::broadcast)
                          ? 1
                          : 0;
    MPI_Allreduce(MPI_IN_PLACE, &casts_first, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    const std::size_t on_wire =
        casts_first == 1 ? size_of(to_dtype) : std::min(size_of(from_dtype), size_of(to_dtype));
    expect_least_traffic(plan, from, to,
                         from.layout.partial().empty() || from_dtype == to_dtype ? on_wire : 0);

    for (const Stream& stream : {Stream(), side}) {
      const Parts parts = from.draw_parts(random, size);
      source.put(parts[rank]);
      target.put({});
      plan.run(source.tensor, target.tensor, {stream});
      side.synchronize();
      EXPECT_EQ(source.get(), parts[rank]);
      EXPECT_EQ(to.value_of(of_all_ranks(target.get(), to)), from.value_of(parts));
    }
  }

  std::mt19937_64 random{(test_seed() * 100) + std::hash<std::string>()(GetParam().name) + size};
  std::mt19937_64 own_random{random() + rank};
  std::vector<Grid> grids;
  std::vector<Mesh> meshes;
  Stream side = context.make_stream("side");
};

TEST_P(RandomRedistributions, MatchTheReferenceAndMoveTheFewestBytes) {
  for (int trial = 0; trial < 40; ++trial) try_one();
}

RUN_IN_ALL_PLACEMENTS(RandomRedistributions);

}  // namespace
}  // namespace meshard::test
