#include "pattern.hpp"

#include <algorithm>
#include <cstring>

namespace meshard::bench {
namespace {

// A prime, so that no chunk's length is a multiple of it.
constexpr std::size_t kPeriod = 2053;

// So many terms of up to 3 fit the smallest dtypes, bf16 and i8.
constexpr int kMostTerms = 40;

/// Calls body(done, in_table, count) over the runs of `count` elements that start at `first`.
template <class Body>
void for_each_run(std::size_t first, std::size_t count, std::size_t turn, const Body& body) {
  std::size_t in_table = (first + (turn * 37)) % kPeriod;
  for (std::size_t done = 0; done < count; in_table = 0) {
    const std::size_t run = std::min(kPeriod - in_table, count - done);
    body(done, in_table, run);
    done += run;
  }
}

}  // namespace

Pattern::Pattern(const Options& options, int rank, int size)
    : options_(options),
      size_(size),
      terms_(scans(options.collective) ? rank + (options.collective == Collective::scan ? 1 : 0)
                                       : size),
      own_(table_of(rank, options.dtype)) {}

int Pattern::value(int rank, std::size_t index) const {
  const auto noise = static_cast<int>(detail::mix(detail::mix(rank, index), 0) >> 40);
  const std::size_t place = (rank + index) % size_;
  if (!reduces(options_.collective) || options_.op >= Op::min) return 1 + (noise % 100);
  if (options_.op == Op::prod) return place < 6 ? 1 + (noise % 2) : 1;
  return place < kMostTerms ? 1 + (noise % 3) : 0;
}

double Pattern::reduced(std::size_t index) const {
  int result = value(0, index);
  for (int rank = 1; rank < terms_; ++rank) {
    const int term = value(rank, index);
    if (options_.op == Op::prod) result *= term;
    if (options_.op == Op::min) result = std::min(result, term);
    if (options_.op == Op::max) result = std::max(result, term);
    if (detail::adds(options_.op)) result += term;
  }
  if (options_.op != Op::avg) return result;
  const DType wide = detail::accumulator_of(options_.dtype, options_.out_dtype);
  const double mean = static_cast<double>(result) / size_;
  return wide == DType::f32 || wide == DType::c64 ? static_cast<float>(mean) : mean;
}

Pattern::Table Pattern::table_of(int rank, DType dtype) const {
  Table table(kPeriod * size_of(dtype));
  const View reals = detail::as_real(View(table.data(), kPeriod, dtype));
  for (std::size_t index = 0; index < reals.count(); ++index) {
    const double number = rank == kNobody ? reduced(index) : value(rank, index);
    const auto whole = static_cast<std::int64_t>(number);
    const View element = reals.slice(index, 1);
    if (is_castable_float(reals.dtype())) {
      cast({&number, 1}, element);
    } else {
      std::memcpy(element.data(), &whole, element.bytes());
    }
  }
  return table;
}

void Pattern::fill(View input, std::size_t turn) {
  const bool staged = input.device() != Device::host;
  if (staged) on_host_.resize(std::max(on_host_.size(), input.bytes()));
  const View target = staged ? View(on_host_.data(), input.count(), input.dtype()) : input;
  const std::size_t element = size_of(input.dtype());
  for_each_run(
      0, input.count(), turn, [&](std::size_t done, std::size_t in_table, std::size_t count) {
        std::memcpy(target.slice(done, count).data(), &own_[in_table * element], count * element);
      });
  cast(target, input);
}

std::size_t Pattern::check(const Job& job, ConstView output, std::size_t turn) {
  if (output.device() != Device::host) {
    on_host_.resize(std::max(on_host_.size(), output.bytes()));
    const View copy(on_host_.data(), output.count(), output.dtype());
    cast(output, copy);
    output = copy;
  }
  const std::size_t element = size_of(output.dtype());
  std::size_t wrong = 0;
  for (const Job::Source& source : job.sources()) {
    Table& table = expected_[source.rank];
    if (table.empty()) table = table_of(source.rank, output.dtype());
    for_each_run(source.in_input, source.count, turn,
                 [&](std::size_t done, std::size_t in_table, std::size_t count) {
                   const auto* got = static_cast<const std::byte*>(
                       output.slice(source.in_output + done, count).data());
                   const std::byte* want = &table[in_table * element];
                   if (std::memcmp(got, want, count * element) == 0) return;
                   for (std::size_t at = 0; at < count * element; at += element) {
                     if (std::memcmp(got + at, want + at, element) != 0) ++wrong;
                   }
                 });
  }
  return wrong;
}

}  // namespace meshard::bench
