#include "variants.hpp"

#include <cstring>
#include <numeric>

#include "../flags.hpp"
#include "../table.hpp"
#include "core/arithmetic.hpp"
#include "meshard/meshard.hpp"

namespace meshard::bench {
namespace {

/// x -> scale * x + shift. Composing such maps is associative, and does not commute.
struct Affine {
  std::uint32_t scale;
  std::uint32_t shift;
};

Affine compose(Affine first, Affine second) {
  return {first.scale * second.scale, (first.shift * second.scale) + second.shift};
}

// NOLINTNEXTLINE(readability-non-const-parameter): MPI fixes the signature.
void compose_for_mpi(void* first, void* second, int* count, MPI_Datatype* /*type*/) {
  const auto* const firsts = static_cast<const Affine*>(first);
  auto* const seconds = static_cast<Affine*>(second);
  for (int index = 0, all = *count; index < all; ++index)
    seconds[index] = compose(firsts[index], seconds[index]);
}

/// A call of meshard, and what a careful user of MPI would write for it.
struct Variant {
  std::string name;
  DType dtype;
  std::function<void()> ours;
  std::function<void()> mpi;
  /// The output starts as a copy of the input, and each call changes it.
  bool is_in_place = false;
};

/// The buffers and calls for one size. MPI's result for the same input is what counts as right.
class Variants {
 public:
  Variants(const Context& context, std::size_t bytes)
      : world_(context.world()),
        rank_(context.rank()),
        size_(context.size()),
        bytes_(detail::round_down(bytes, std::size_t{32} * size_)),
        memory_(3 * (bytes_ + detail::kPage)),
        counts_(size_, bytes_ / size_ / sizeof(double)),
        places_(size_),
        mpi_counts_(counts_.begin(), counts_.end()) {
    // Slices of half the room, in reverse order.
    for (int member = 0; member < size_; ++member)
      places_[member] = (size_ - 1 - member) * counts_[0];
    halves_.assign(size_, counts_[0] / 2);
    mpi_halves_.assign(halves_.begin(), halves_.end());
    mpi_places_.assign(places_.begin(), places_.end());
    MPI_Op_create(compose_for_mpi, 0, &mpi_compose_);
  }
  Variants(const Variants&) = delete;
  Variants& operator=(const Variants&) = delete;
  ~Variants() { MPI_Op_free(&mpi_compose_); }

  [[nodiscard]] std::vector<Variant> list() {
    return {
        reduction("max_located", DType::located_f32, Op::max, MPI_FLOAT_INT, MPI_MAXLOC),
        reduction("bit_or", DType::u64, Op::bit_or, MPI_UINT64_T, MPI_BOR),
        reduction("logical_and", DType::i32, Op::logical_and, MPI_INT32_T, MPI_LAND),
        reduction("bool_or", DType::boolean, Op::logical_or, MPI_CXX_BOOL, MPI_LOR),
        reduction("i16_sum", DType::i16, Op::sum, MPI_INT16_T, MPI_SUM),
        {"factor", DType::f64,
         [this] { world_.all_reduce(input(), output(), {.factor = 1.0 + rank_}); },
         [this] {
           const double factor = 1.0 + rank_;
           std::ranges::transform(input().as<double>(), output().as<double>().begin(),
                                  [=](double value) { return factor * value; });
           MPI_Allreduce(MPI_IN_PLACE, output().data(), count(DType::f64), MPI_DOUBLE, MPI_SUM,
                         MPI_COMM_WORLD);
         }},
        {"custom_op", DType::u64,
         [this] { world_.all_reduce(input(DType::u64), output(DType::u64), {.custom = compose_}); },
         [this] {
           MPI_Allreduce(input().data(), output().data(), count(DType::u64), MPI_UINT64_T,
                         mpi_compose_, MPI_COMM_WORLD);
         }},
        {"all_to_all_in_place", DType::f64, [this] { world_.all_to_all(output(), output()); },
         [this] {
           MPI_Alltoall(MPI_IN_PLACE, 0, MPI_DOUBLE, output().data(), mpi_counts_[0], MPI_DOUBLE,
                        MPI_COMM_WORLD);
         },
         true},
        {"displacements", DType::f64,
         [this] { world_.all_to_all_v(input(), output(), {halves_, places_}, {halves_, places_}); },
         [this] {
           MPI_Alltoallv(input().data(), mpi_halves_.data(), mpi_places_.data(), MPI_DOUBLE,
                         output().data(), mpi_halves_.data(), mpi_places_.data(), MPI_DOUBLE,
                         MPI_COMM_WORLD);
         }},
        {"unknown_counts", DType::f64,
         [this] {
           world_.all_to_all_v(
               input(), Resizable([this](std::size_t count) { return output().slice(0, count); }),
               counts_);
         },
         [this] {
           MPI_Alltoall(mpi_counts_.data(), 1, MPI_INT, mpi_found_.data(), 1, MPI_INT,
                        MPI_COMM_WORLD);
           std::exclusive_scan(mpi_found_.begin(), mpi_found_.end(), mpi_starts_.begin(), 0);
           MPI_Alltoallv(input().data(), mpi_counts_.data(), mpi_starts_.data(), MPI_DOUBLE,
                         output().data(), mpi_found_.data(), mpi_starts_.data(), MPI_DOUBLE,
                         MPI_COMM_WORLD);
         }},
        {"any_message", DType::f64,
         [this] {
           if (rank_ == size_ - 1 && size_ > 1) world_.send(input(), {0, 7});
           if (rank_ == 0 && size_ > 1)
             std::ignore = world_.recv_up_to(output(), {kAnySource, kAnyTag});
         },
         [this] {
           if (rank_ == size_ - 1 && size_ > 1)
             MPI_Send(input().data(), count(DType::f64), MPI_DOUBLE, 0, 7, MPI_COMM_WORLD);
           if (rank_ == 0 && size_ > 1)
             MPI_Recv(output().data(), count(DType::f64), MPI_DOUBLE, MPI_ANY_SOURCE, MPI_ANY_TAG,
                      MPI_COMM_WORLD, MPI_STATUS_IGNORE);
         }},
    };
  }

  Json measure(const Variant& variant, Race race) {
    // An even number of swaps in a row would leave nothing to check.
    if (variant.is_in_place && race.back_to_back) race.iterations |= 1;
    // Two sets of values take turns, since unchanged ones would stay in the readers' caches.
    std::array<std::vector<std::byte>, 2> inputs;
    std::array<std::vector<std::byte>, 2> expected;
    std::size_t turn = 0;
    race.prepare = [&] {
      const std::vector<std::byte>& values = inputs.at(++turn % 2);
      std::memcpy((variant.is_in_place ? output() : input()).data(), values.data(), bytes_);
    };
    std::memset(output().data(), 0, bytes_);
    for (const std::size_t set : {1, 0}) {
      inputs.at(set) = make_values(variant.dtype, set);
      race.prepare();
      variant.mpi();
      expected.at(set).resize(bytes_);
      std::memcpy(expected.at(set).data(), output().data(), bytes_);
    }
    race.count_wrong = [&]() -> std::uint64_t {
      return std::memcmp(output().data(), expected.at(turn % 2).data(), bytes_) != 0 ? 1 : 0;
    };
    std::vector<Runner> runners = {{"meshard", variant.ours}, {"mpi", variant.mpi}};
    race.run(runners);
    return {{"variant", variant.name},
            {"bytes", bytes_},
            {"meshard_us", runners[0].microseconds},
            {"mpi_us", runners[1].microseconds},
            {"vs_mpi", runners[1].microseconds / runners[0].microseconds}};
  }

 private:
  /// At a page's start, or malloc's choice of places would decide how fast memcpy is.
  [[nodiscard]] View buffer(std::size_t which, DType dtype) {
    const auto address = reinterpret_cast<std::uintptr_t>(memory_.data());
    const std::size_t start =
        detail::round_up(address + (which * (bytes_ + detail::kPage)), detail::kPage) - address;
    return {&memory_[start], bytes_ / size_of(dtype), dtype};
  }
  [[nodiscard]] View input(DType dtype = DType::f64) { return buffer(0, dtype); }
  [[nodiscard]] View output(DType dtype = DType::f64) { return buffer(1, dtype); }
  [[nodiscard]] int count(DType dtype) const { return static_cast<int>(bytes_ / size_of(dtype)); }

  Variant reduction(const std::string& name, DType dtype, Op op, MPI_Datatype type, MPI_Op mpi_op) {
    return {name, dtype, [=, this] { world_.all_reduce(input(dtype), output(dtype), {.op = op}); },
            [=, this] {
              MPI_Allreduce(input().data(), output().data(), count(dtype), type, mpi_op,
                            MPI_COMM_WORLD);
            }};
  }

  /// Small whole numbers, whose sums are exact in any order.
  [[nodiscard]] std::vector<std::byte> make_values(DType dtype, std::size_t set) const {
    std::vector<std::byte> bytes(bytes_);
    for (std::size_t index = 0; index < bytes_ / size_of(dtype); ++index) {
      const std::uint64_t noise =
          (detail::mix(detail::mix(detail::mix(set, rank_), index), 0) >> 40) %
          (dtype == DType::boolean ? 2 : 100);
      const auto as_f64 = static_cast<double>(noise);
      const Located<float> located{static_cast<float>(noise), rank_};
      const std::uint64_t bits = dtype == DType::u64 ? noise * 0x100000001 : noise;
      const void* value = dtype == DType::f64 ? static_cast<const void*>(&as_f64) : &bits;
      std::memcpy(&bytes[index * size_of(dtype)], dtype == DType::located_f32 ? &located : value,
                  size_of(dtype));
    }
    return bytes;
  }

  Group world_;
  int rank_;
  int size_;
  std::size_t bytes_;
  std::vector<std::byte> memory_;
  std::vector<std::size_t> counts_;
  std::vector<std::size_t> places_;
  std::vector<std::size_t> halves_;
  std::vector<int> mpi_counts_;
  std::vector<int> mpi_places_;
  std::vector<int> mpi_halves_;
  std::vector<int> mpi_found_ = std::vector<int>(size_);
  std::vector<int> mpi_starts_ = std::vector<int>(size_);
  CustomOp compose_ =
      CustomOp::of<Affine>([](Affine first, Affine second) { return compose(first, second); });
  MPI_Op mpi_compose_ = MPI_OP_NULL;
};

}  // namespace

void run_variants_bench(const Context& context, int argc, char** argv) {
  std::vector<std::size_t> sizes = {4 << 10, 32 << 10, 256 << 10, 2 << 20, 16 << 20};
  std::vector<std::string> only;
  Race race;
  std::string json;
  const std::size_t least = std::size_t{32} * context.size();
  std::vector<std::string> names;
  for (const Variant& each : Variants(context, least).list()) names.push_back(each.name);
  CLI::App app("Times the other ops and forms of the collectives on the host, in turn with MPI.",
               "meshard-bench variants");
  app.add_option("--sizes", sizes, "The bytes of a rank's input [4K,32K,256K,2M,16M]")
      ->delimiter(',')
      ->transform(CLI::AsSizeValue(/*kb_is_1000=*/false))
      ->check(CLI::Range(least, std::size_t{1} << 30));
  app.add_option("--only", only, "Which to time [all]")
      ->delimiter(',')
      ->check(CLI::IsMember(names));
  add_race_flags(app, race, json);
  if (!parse_flags(app, argc, argv, context)) return;
  if (context.rank() == 0) check_writable(json);

  Json report = {{"operation", "variants"}, {"device", "host"}};
  for (std::size_t index = 0; index < names.size(); ++index) {
    if (!only.empty() && std::ranges::count(only, names[index]) == 0) continue;
    for (const std::size_t bytes : sizes) {
      Variants variants(context, std::max(bytes, least));
      report["results"].push_back(variants.measure(variants.list()[index], race));
    }
  }
  finish_table(context, report, json);
}

}  // namespace meshard::bench
