#include "job.hpp"

#include <bit>
#include <numeric>

namespace meshard::bench {
namespace {

using enum Collective;

bool is_uneven(Collective each) {
  return each == all_gather_v || each == reduce_scatter_v || has_pair_counts(each);
}

bool is_sliced(Collective each) {
  return each != all_reduce && each != reduce && each != broadcast && !scans(each) &&
         each < barrier;
}

std::size_t start_of(const std::vector<std::size_t>& counts, int rank) {
  return std::accumulate(counts.begin(), counts.begin() + rank, std::size_t{0});
}

}  // namespace

Job::Job(const Options& all_options, std::size_t wanted_bytes, int own_rank, int ranks)
    : options(all_options), collective(options.collective), rank(own_rank), size(ranks) {
  const std::size_t element = std::max(size_of(options.dtype), size_of(options.out_dtype));
  slice = collective == barrier ? 0 : wanted_bytes / element / (is_sliced(collective) ? size : 1);
  if (options.redistributes) {
    // Here the size is that of the whole matrix, of which a rank has one band.
    tile_rows =
        std::size_t{1} << ((std::bit_width(std::max<std::size_t>(slice / size, 1)) - 1) / 2);
    tile_columns = slice / size / tile_rows;
    slice = tile_rows * tile_columns;
  }
  whole = slice * (is_sliced(collective) ? size : 1);
  bytes = whole * element * (options.redistributes ? size : 1);
  counts = counts_at(rank);
  const bool gathers = collective == all_gather || collective == all_gather_v ||
                       collective == gather || collective == gather_v;
  const bool scatters = collective == reduce_scatter || collective == reduce_scatter_v ||
                        collective == scatter || collective == scatter_v;
  input_count = gathers ? counts[rank] : whole;
  output_count = scatters ? counts[rank] : whole;
  if (rank != options.root &&
      (collective == broadcast || collective == scatter || collective == scatter_v))
    input_count = 0;
  if (rank != options.root &&
      (collective == reduce || collective == gather || collective == gather_v))
    output_count = 0;
  find_partners();
}

void Job::find_partners() {
  if (collective == exchange) {
    to = (rank + 1) % size;
    from = (rank + size - 1) % size;
  }
  if (collective == send) {
    // From each rank of the first half to one of the second, which is on another node if any is.
    const int half = size / 2;
    if (rank < half) to = rank + half;
    if (rank >= half && rank < 2 * half) from = rank - half;
    if (to == kNobody) input_count = 0;
    if (from == kNobody) output_count = 0;
  }
}

// Uneven slices run from half of the mean to one and a half times it.
std::vector<std::size_t> Job::counts_at(int holder) const {
  std::vector<std::size_t> all(size, slice);
  const int turned = collective == all_to_all_v ? holder : 0;
  for (int low = 0; is_uneven(collective) && low < size / 2; ++low) {
    const std::size_t shift =
        slice * (size - 1 - (2 * low)) / (2 * static_cast<std::size_t>(size - 1));
    all[(low + size - turned) % size] -= shift;
    all[((2 * size) - 1 - low - turned) % size] += shift;
  }
  return all;
}

std::vector<Job::Source> Job::sources() const {
  // MPI leaves the first output of an exclusive scan undefined.
  if (output_count == 0 || (collective == exclusive_scan && rank == 0)) return {};
  if (reduces(collective)) {
    return {{0, output_count, kNobody, is_sliced(collective) ? own_start() : 0}};
  }
  if (is_pairwise(collective)) return {{0, output_count, from, 0}};
  if (collective == broadcast || collective == scatter || collective == scatter_v) {
    return {{0, output_count, options.root, collective != broadcast ? own_start() : 0}};
  }
  std::vector<Source> all;
  if (options.redistributes) {
    for (std::size_t row = 0; row < size * tile_rows; ++row) {
      all.push_back({row * tile_columns, tile_columns, static_cast<int>(row / tile_rows),
                     ((row % tile_rows * size) + rank) * tile_columns});
    }
    return all;
  }
  std::size_t start = 0;
  for (int peer = 0; peer < size; start += counts[peer++]) {
    const bool deals = collective == all_to_all || collective == all_to_all_v;
    all.push_back({start, counts[peer], peer, deals ? start_of(counts_at(peer), rank) : 0});
  }
  return all;
}

double Job::bus_factor() const {
  const double others = (size - 1.0) / size;
  if (options.redistributes) return others / size;
  if (collective == all_reduce) return 2 * others;
  return is_sliced(collective) ? others : 1;
}

bool Job::has_root() const {
  return collective == reduce || collective == gather || collective == broadcast ||
         collective == scatter || collective == gather_v || collective == scatter_v;
}

bool Job::has_form_in_place() const {
  return collective < all_to_all && options.dtype == options.out_dtype;
}

std::size_t Job::own_start() const { return is_sliced(collective) ? start_of(counts, rank) : 0; }

bool Job::is_symmetric() const {
  return collective == all_reduce || collective == all_gather || collective == reduce_scatter;
}

void Job::run(const Group& group, ConstView input, View output, const Stream& stream) const {
  const ReduceOptions summed{.op = options.op, .stream = stream};
  const ReduceScatterOptions scattered{.op = options.op, .stream = stream};
  const CallOptions moved{.stream = stream};
  switch (collective) {
    case all_reduce: group.all_reduce(input, output, summed); break;
    case reduce: group.reduce(input, output, options.root, summed); break;
    case reduce_scatter: group.reduce_scatter(input, output, scattered); break;
    case reduce_scatter_v: group.reduce_scatter_v(input, output, counts, scattered); break;
    case scan: group.scan(input, output, summed); break;
    case exclusive_scan: group.exclusive_scan(input, output, summed); break;
    case gather_v: group.gather_v(input, output, counts, options.root, moved); break;
    case scatter_v: group.scatter_v(input, output, counts, options.root, moved); break;
    case all_gather: group.all_gather(input, output, moved); break;
    case all_gather_v: group.all_gather_v(input, output, counts, moved); break;
    case gather: group.gather(input, output, options.root, moved); break;
    case broadcast: group.broadcast(input, output, options.root, moved); break;
    case scatter: group.scatter(input, output, options.root, moved); break;
    case all_to_all: group.all_to_all(input, output, moved); break;
    case all_to_all_v: group.all_to_all_v(input, output, counts, counts, moved); break;
    case barrier: group.barrier(moved); break;
    default: group.exchange(input, to, output, from, moved);
  }
}

}  // namespace meshard::bench
