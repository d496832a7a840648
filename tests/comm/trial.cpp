#include "comm/trial.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>

#include "support/reference.hpp"

namespace meshard::test {
namespace {

/// Floats, or the parts of complex numbers.
View reals_of(const Bytes& bytes, DType dtype) {
  if (is_complex(dtype)) dtype = dtype == DType::c64 ? DType::f32 : DType::f64;
  return {const_cast<std::uint8_t*>(bytes.data()), bytes.size() / size_of(dtype), dtype};
}

bool has_reals(DType dtype) { return is_castable_float(dtype) || is_complex(dtype); }

Bytes from_reals(const std::vector<double>& values, DType dtype) {
  Bytes bytes(values.size() * size_of(reals_of({}, dtype).dtype()));
  write(values, reals_of(bytes, dtype));
  return bytes;
}

Bytes run_of(const Bytes& bytes, DType dtype, std::size_t start, std::size_t count) {
  const auto run = std::span(bytes).subspan(start * size_of(dtype), count * size_of(dtype));
  return {run.begin(), run.end()};
}

std::size_t sum_before(const std::vector<std::size_t>& counts, int end) {
  return std::accumulate(counts.begin(), counts.begin() + end, std::size_t{0});
}

template <class T>
Bytes reduce_integers(const std::vector<Bytes>& terms, Op op, const Bytes& old) {
  Bytes results(terms[0].size());
  for (std::size_t byte = 0; byte < results.size(); byte += sizeof(T)) {
    const auto at = [&](const Bytes& bytes) {
      T value{};
      std::memcpy(&value, &bytes[byte], sizeof(T));
      return value;
    };
    T result = at(terms[0]);
    for (const Bytes& term : std::span(terms).subspan(1)) {
      if (op == Op::min) result = std::min(result, at(term));
      if (op == Op::max) result = std::max(result, at(term));
      if (op == Op::prod) __builtin_mul_overflow(result, at(term), &result);
      if (op <= Op::avg) __builtin_add_overflow(result, at(term), &result);
    }
    if (op == Op::avg) result /= static_cast<T>(terms.size());
    if (!old.empty()) __builtin_add_overflow(result, at(old), &result);
    std::memcpy(&results[byte], &result, sizeof(T));
  }
  return results;
}

}  // namespace

void put_bytes(const Bytes& bytes, View view) {
  cast(bytes, {view.data(), bytes.size(), DType::u8, view.device()});
}

testing::AssertionResult has_bytes(View view, const Bytes& expected) {
  Bytes actual(view.bytes());
  cast(View(view.data(), actual.size(), DType::u8, view.device()), actual);
  if (actual == expected) return testing::AssertionSuccess();
  const auto byte = std::ranges::mismatch(actual, expected).in1 - actual.begin();
  return testing::AssertionFailure()
         << "element " << byte / size_of(view.dtype()) << " of " << view.count() << " is wrong";
}

std::vector<std::vector<int>> nodes_of(const Context& context, const Group& group) {
  std::vector<std::vector<int>> nodes;
  std::map<int, std::size_t> index;
  for (int member = 0; member < group.size(); ++member) {
    const auto entry = index.try_emplace(context.node_of(group.ranks()[member]), nodes.size());
    if (entry.second) nodes.emplace_back();
    nodes[entry.first->second].push_back(member);
  }
  return nodes;
}

Trial::Trial(std::mt19937_64& random, int ranks, std::size_t longest, Kind of_kind)
    : kind(of_kind),
      size(ranks),
      root(static_cast<int>(random() % ranks)),
      from(static_cast<DType>(random() % (random() % 2 == 0 ? 4 : 12))),
      to(from),
      op(static_cast<Op>(random() % (is_complex(from) || random() % 2 == 0 ? 2 : 5))),
      accumulate(scatters() && reduces() && op <= Op::avg && random() % 3 == 0),
      order(static_cast<SumOrder>(random() % 3)) {
  if (!reduces() && random() % 5 == 0) from = to = static_cast<DType>(12 + (random() % 5));
  if (kind != Kind::exchange && random() % 2 == 0) {
    if (is_castable_float(from)) to = kFloatDTypes[random() % 4];
    if (is_complex(from)) to = random() % 2 == 0 ? DType::c64 : DType::c128;
  }
  draw_counts(random, longest);
}

void Trial::draw_counts(std::mt19937_64& random, std::size_t longest) {
  const auto draw_count = [&] { return random() % ((longest >> (random() % 4 * 3)) + 1); };
  std::size_t count = draw_count();
  // Whole slices for all ranks take paths of their own.
  if (random() % 4 == 0) count -= count % (64 * static_cast<std::size_t>(size));
  counts.assign(size, std::vector(size, count));
  for (int first = 0; first < size; ++first) {
    count = random() % 4 == 0 ? 0 : draw_count();
    for (int second = 0; second < size; ++second) {
      if (kind == Kind::all_gather_v || kind == Kind::exchange) counts[first][second] = count;
      if (kind == Kind::reduce_scatter_v) counts[second][first] = count;
      if (kind == Kind::all_to_all_v) counts[first][second] = random() % 4 == 0 ? 0 : draw_count();
    }
  }
}

bool Trial::gathers() const {
  return kind == Kind::all_gather || kind == Kind::all_gather_v || kind == Kind::gather ||
         kind == Kind::all_to_all || kind == Kind::all_to_all_v;
}

bool Trial::scatters() const {
  return kind == Kind::reduce_scatter || kind == Kind::reduce_scatter_v || kind == Kind::scatter ||
         kind == Kind::all_to_all || kind == Kind::all_to_all_v;
}

bool Trial::has_form_in_place() const {
  return from == to && !accumulate && kind < Kind::all_to_all;
}

std::vector<std::size_t> Trial::counts_into(int rank) const {
  std::vector<std::size_t> column(size);
  for (int sender = 0; sender < size; ++sender) column[sender] = counts[sender][rank];
  return column;
}

std::size_t Trial::input_count(int rank) const {
  if (rank != root && (kind == Kind::broadcast || kind == Kind::scatter)) return 0;
  return scatters() ? sum_before(counts[rank], size) : counts[rank][0];
}

std::size_t Trial::output_count(int rank) const {
  if (rank != root && (kind == Kind::reduce || kind == Kind::gather)) return 0;
  if (kind == Kind::exchange) return counts[(rank + size - root) % size][rank];
  return gathers() ? sum_before(counts_into(rank), size) : counts[0][rank];
}

std::size_t Trial::start_in_place(int rank) const {
  if (gathers()) return sum_before(counts_into(rank), rank);
  return scatters() ? sum_before(counts[rank], rank) : 0;
}

Bytes Trial::draw_values(std::mt19937_64& random, DType dtype, std::size_t count,
                         bool any_order) const {
  if (!has_reals(dtype)) {
    Bytes bytes(count * size_of(dtype));
    for (std::uint8_t& byte : bytes) byte = static_cast<std::uint8_t>(random());
    return bytes;
  }
  std::vector<double> values =
      random_values(random, reals_of({}, dtype).dtype(), count * (is_complex(dtype) ? 2 : 1));
  for (double& value : values) {
    if (!any_order || op > Op::prod) break;
    value = op == Op::prod ? std::array{1.0, -1.0, 2.0, 0.5}[random() % 4]
                           : static_cast<double>(random() % 61) - 30;
  }
  return from_reals(values, dtype);
}

Bytes Trial::reduced(const std::vector<Bytes>& terms, const std::vector<std::vector<int>>& nodes,
                     const Bytes& old) const {
  switch (from) {
    case DType::i8: return reduce_integers<std::int8_t>(terms, op, old);
    case DType::u8: return reduce_integers<std::uint8_t>(terms, op, old);
    case DType::i32: return reduce_integers<std::int32_t>(terms, op, old);
    case DType::u32: return reduce_integers<std::uint32_t>(terms, op, old);
    case DType::i64: return reduce_integers<std::int64_t>(terms, op, old);
    case DType::u64: return reduce_integers<std::uint64_t>(terms, op, old);
    default: break;
  }
  ReferenceReduction reference{.inputs = {},
                               .nodes = nodes,
                               .input_dtype = reals_of({}, from).dtype(),
                               .output_dtype = reals_of({}, to).dtype(),
                               .divisor = op == Op::avg ? size : 1.0,
                               .added = read(reals_of(old, to)),
                               .op = op};
  for (const Bytes& term : terms) reference.inputs.push_back(read(reals_of(term, from)));
  return from_reals(reference.result(), to);
}

Bytes Trial::expected(int rank, const std::vector<Bytes>& inputs,
                      const std::vector<std::vector<int>>& nodes, const Bytes& old) const {
  if (output_count(rank) == 0) return {};
  const auto slice_from = [&](int sender) {
    return run_of(inputs[sender], from, scatters() ? sum_before(counts[sender], rank) : 0,
                  counts[sender][rank]);
  };
  std::vector<Bytes> slices;
  for (int sender = 0; sender < size; ++sender) {
    const int only = kind == Kind::exchange ? (rank + size - root) % size : root;
    if (reduces() || gathers() || sender == only) slices.push_back(slice_from(sender));
  }
  if (reduces()) return reduced(slices, nodes, old);
  Bytes all;
  for (const Bytes& slice : slices) all.insert(all.end(), slice.begin(), slice.end());
  return from == to ? all : from_reals(read(reals_of(all, from)), to);
}

void Trial::call(const Group& group, View input, View output, const Stream& stream) const {
  const int rank = group.rank();
  const ReduceOptions whole = {op, stream, order};
  const ReduceScatterOptions sliced = {op, accumulate, stream, order};
  // The counts are gone before an enqueued call runs.
  const std::vector<std::size_t> sent = counts[rank];
  const std::vector<std::size_t> received = counts_into(rank);
  switch (kind) {
    case Kind::all_reduce: group.all_reduce(input, output, whole); break;
    case Kind::reduce: group.reduce(input, output, root, whole); break;
    case Kind::reduce_scatter: group.reduce_scatter(input, output, sliced); break;
    case Kind::reduce_scatter_v: group.reduce_scatter_v(input, output, sent, sliced); break;
    case Kind::all_gather: group.all_gather(input, output, {stream}); break;
    case Kind::all_gather_v: group.all_gather_v(input, output, received, {stream}); break;
    case Kind::gather: group.gather(input, output, root, {stream}); break;
    case Kind::broadcast: group.broadcast(input, output, root, {stream}); break;
    case Kind::scatter: group.scatter(input, output, root, {stream}); break;
    case Kind::all_to_all: group.all_to_all(input, output, {stream}); break;
    case Kind::all_to_all_v: group.all_to_all_v(input, output, sent, received, {stream}); break;
    default:
      group.exchange(input, (rank + root) % size, output, (rank + size - root) % size, {stream});
  }
}

std::ostream& operator<<(std::ostream& out, const Trial& trial) {
  return out << "kind " << static_cast<int>(trial.kind) << ", " << trial.counts[0][0] << " of "
             << name_of(trial.from) << " into " << name_of(trial.to) << ", " << name_of(trial.op)
             << ", " << name_of(trial.order) << ", root " << trial.root << ", accumulate "
             << trial.accumulate;
}

}  // namespace meshard::test
