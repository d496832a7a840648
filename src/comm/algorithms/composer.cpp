#include "comm/algorithms/composer.hpp"

#include <cstring>

#include "comm/algorithms/epilogue.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

/// The elements that are never cut apart.
std::size_t unit_of(const Call& call) {
  return call.custom != nullptr ? elements_in(call.custom->record_bytes, call.input.dtype()) : 1;
}

}  // namespace

Coroutine Composer::run(const Call& call) {
  if (call.swaps_in_place) return swap_in_place(call);
  if (call.custom == nullptr && !scans(call.collective))
    return scatters(call.collective) ? scatter_with_factor(call) : sum_with_factor(call);
  if (call.custom != nullptr && call.custom->record_bytes * members_.size() > longest_row(1))
    return fold_by_doubling(call);
  const DType dtype = call.custom != nullptr ? call.input.dtype() : call.wide_dtype();
  const bool is_short = call.input.count() <= unit_of(call) ||
                        call.input.count() * size_of(dtype) <= most_gathered() / members_.size();
  return is_short ? fold_gathered(call, dtype) : fold_transposed(call, dtype);
}

Call Composer::part_of(const Call& call, Collective collective, ConstView input,
                       View output) const {
  const bool has_root = collective == Collective::reduce || collective == Collective::gather;
  Call part{.collective = collective,
            .input = input,
            .output = output,
            .op = reduces(collective) ? call.op : Op::sum,
            .order = call.order,
            .root = has_root ? call.root : kNobody,
            .hints = {.is_blocking = call.hints.is_blocking,
                      .whole_output_bytes = overlap(output, call.output) ? call.output.bytes() : 0},
            .number = call.number};
  if (collective == Collective::broadcast) part.root = members_.size() - 1;
  if (collective == Collective::all_to_all_v) {
    part.input_starts = shift_starts_.data();
    part.output_starts = shift_starts_.data() + members_.size() + 1;
  }
  part.sign(members_.self, members_.size(), {});
  return part;
}

std::size_t Composer::row_length(std::size_t wanted, std::size_t rows, DType dtype,
                                 std::size_t unit) const {
  const std::size_t longest =
      std::max(round_down(elements_in(longest_row(rows), dtype), unit), unit);
  return std::clamp(round_up(wanted, unit), unit, longest);
}

void Composer::copy(ConstView input, View output, double factor) {
  reduce({.first = input, .output = output, .factor = factor});
}

/// Copies a piece of each of the input's slices into its row. The rest of a row keeps old values,
/// whose results no member reads.
void Composer::pack_slices(const Call& call, std::size_t offset, View rows) {
  const int size = members_.size();
  const std::size_t row = rows.count() / size;
  const Slices slices = call.input_slices(size);
  for (int member = 0; member < size; ++member) {
    const ConstView piece = slices.of(call.input, member, offset, row);
    copy(piece, rows.slice(member * row, piece.count()), call.factor);
  }
}

/// Replaces each row by the combination of the rows up to it.
void Composer::combine_rows(const Call& call, View all, std::size_t rows) {
  if (call.custom == nullptr) {
    scan_rows(all, rows, call.op);
    return;
  }
  const std::size_t row = all.count() / rows;
  try {
    for (std::size_t next = 1; next < rows && row > 0; ++next) {
      call.custom->function(all.slice((next - 1) * row, row).data(),
                            all.slice(next * row, row).data(), row / unit_of(call));
    }
  } catch (...) {
    throw prefixed("its custom op has failed", current_error());
  }
}

Coroutine Composer::sum_with_factor(const Call& call) {
  co_await compare(call);
  const DType wide = call.wide_dtype();
  const View products = scratch(row_length(call.input.count(), 1, wide), wide);
  for (std::size_t done = 0; done < call.input.count(); done += products.count()) {
    const ConstView input = clamp(call.input, done, products.count());
    const View terms = products.slice(0, input.count());
    copy(input, terms, call.factor);
    const Call part =
        part_of(call, call.collective, terms, clamp(call.output, done, input.count()));
    co_await run_part(part);
  }
}

// The sums stay in scratch memory, because on a GPU each member's output may be another slice of a
// registered buffer, which NCCL allows only in place.
Coroutine Composer::scatter_with_factor(const Call& call) {
  co_await compare(call);
  const std::size_t size = members_.size();
  const DType wide = call.wide_dtype();
  const std::size_t longest = call.input_slices(members_.size()).longest();
  const std::size_t row = row_length(longest, size, wide);
  const View rows = scratch(size * row, wide);
  for (std::size_t done = 0; done < longest; done += row) {
    const std::size_t length = std::min(row, longest - done);
    const View terms = rows.slice(0, size * length);
    const View sums = terms.slice(members_.self * length, length);
    pack_slices(call, done, terms);
    const Call part = part_of(call, Collective::reduce_scatter, terms, sums);
    co_await run_part(part);
    const View output = clamp(call.output, done, length);
    reduce(
        {.first = sums.slice(0, output.count()), .output = output, .accumulate = call.accumulate});
  }
}

Coroutine Composer::fold_gathered(const Call& call, DType dtype) {
  const int size = members_.size();
  const std::size_t count = call.input.count();
  const View all = scratch(size * count, dtype);
  const View own = all.slice(members_.self * count, count);
  copy(call.input, own, call.factor);
  Call part = part_of(call, Collective::all_gather, own, all);
  // The gather reads only the count and the dtypes of its signature. If the call's own has the
  // same, that travels instead, and the calls need no step of their own to be compared.
  if (call.signature.input_dtype == dtype && call.signature.output_dtype == dtype) {
    part.signature = call.signature;
  } else {
    co_await compare(call);
  }
  co_await run_part(part);

  if (call.output.count() == 0) co_return;
  const int terms = scans(call.collective) ? terms_of_scan(call, members_.self) : size;
  if (terms == 0) {
    if (call.custom == nullptr) fill_identity(call.output, call.op);
  } else if (call.custom == nullptr) {
    reduce({.first = all.slice(0, count), .rows = terms, .output = call.output, .op = call.op});
  } else {
    combine_rows(call, all.slice(0, terms * count), terms);
    const View result = all.slice((terms - 1) * count, count);
    copy(scatters(call.collective) ? call.input_slices(size).of(result, members_.self) : result,
         call.output);
  }
}

Coroutine Composer::fold_transposed(const Call& call, DType dtype) {
  co_await compare(call);
  const std::size_t size = members_.size();
  const bool is_scattered = scatters(call.collective);
  const std::size_t unit = unit_of(call);
  const std::size_t total =
      is_scattered ? size * call.input_slices(members_.size()).longest() : call.input.count();
  const std::size_t longest = row_length(ceil_div(total, size), (2 * size) + 1, dtype, unit);
  const View memory = scratch(((2 * size) + 1) * longest, dtype);
  for (std::size_t done = 0; done < total; done += size * longest) {
    const std::size_t row = std::min(longest, round_up(ceil_div(total - done, size), unit));
    const View spare = memory.slice(0, size * row);
    // The row before the members' is for the identity of an exclusive scan.
    const View rows = memory.slice(size * row, (size + 1) * row);
    ConstView sent = clamp(call.input, done, size * row);
    if (is_scattered) {
      pack_slices(call, done / size, spare);
      sent = spare;
    } else if (sent.count() < spare.count() || sent.dtype() != dtype || call.has_factor) {
      copy(sent, spare.slice(0, sent.count()), call.factor);
      // A custom op is only ever given real values.
      for (std::size_t at = sent.count(); call.custom != nullptr && at < spare.count(); at += unit)
        copy(sent.slice(0, unit), spare.slice(at, unit));
      sent = spare;
    }
    const Call part = part_of(call, Collective::all_to_all, sent, rows.slice(row, size * row));
    co_await run_part(part);
    if (is_scattered) {
      combine_scattered(call, part.output, clamp(call.output, done / size, row));
    } else {
      combine_rows(call, part.output, size);
      co_await pass_on(call, rows, spare, clamp(call.output, done, size * row));
    }
  }
}

/// Sends `own` to the member that lies `distance` further, and fills `left` from the one as far
/// before.
Coroutine Composer::shift(const Call& call, ConstView own, View left, int distance) {
  const int size = members_.size();
  const int to = members_.self + distance;
  const int from = members_.self - distance;
  if (to >= size) own = own.slice(0, 0);
  if (from < 0) left = left.slice(0, 0);
  shift_starts_.clear();
  for (int member = 0; member <= size; ++member)
    shift_starts_.push_back(member > to ? own.count() : 0);
  for (int member = 0; member <= size; ++member)
    shift_starts_.push_back(member > from ? left.count() : 0);
  const Call part = part_of(call, Collective::all_to_all_v, own, left);
  co_await run_part(part);
}

Coroutine Composer::fold_by_doubling(const Call& call) {
  co_await compare(call);
  const int self = members_.self;
  const std::size_t longest = row_length(call.input.count(), 2, call.input.dtype(), unit_of(call));
  const View memory = scratch(2 * longest, call.input.dtype());
  // Where this member's output lies in the whole result.
  const std::size_t start =
      scatters(call.collective) ? call.input_slices(members_.size()).start(self) : 0;
  for (std::size_t done = 0; done < call.input.count(); done += longest) {
    const std::size_t row = std::min(longest, call.input.count() - done);
    const View left = memory.slice(0, row);
    const View own = memory.slice(row, row);
    copy(call.input.slice(done, row), own);
    for (int distance = 1; distance < members_.size(); distance *= 2) {
      co_await shift(call, own, left, distance);
      if (self >= distance) combine_rows(call, memory.slice(0, 2 * row), 2);
    }
    if (call.collective == Collective::exclusive_scan) {
      co_await shift(call, own, left, 1);
      if (self > 0) copy(left, call.output.slice(done, row));
      continue;
    }
    if (!scans(call.collective)) {
      // Only the root of a broadcast may have an input.
      const View result = own.slice(0, self + 1 == members_.size() ? row : 0);
      const Call part = part_of(call, Collective::broadcast, result, own);
      co_await run_part(part);
    }
    const std::size_t first = std::max(done, start);
    const std::size_t end = std::min(done + row, start + call.output.count());
    if (first < end)
      copy(own.slice(first - done, end - first), call.output.slice(first - start, end - first));
  }
}

/// For a reduce_scatter with a custom op. Only the start of each row may hold values.
void Composer::combine_scattered(const Call& call, View rows, View output) {
  const std::size_t size = members_.size();
  const std::size_t row = rows.count() / size;
  const std::size_t count = output.count();
  for (std::size_t member = 1; member < size && count < row; ++member) {
    std::memmove(rows.slice(member * count, count).data(), rows.slice(member * row, count).data(),
                 output.bytes());
  }
  combine_rows(call, rows.slice(0, size * count), size);
  copy(rows.slice((size - 1) * count, count), output);
}

/// Sends the results of a transposed piece to the members that need them.
Coroutine Composer::pass_on(const Call& call, View rows, View spare, View output) {
  const std::size_t size = members_.size();
  const std::size_t row = spare.count() / size;
  const bool is_exclusive = call.collective == Collective::exclusive_scan;
  if (is_exclusive && call.custom == nullptr) fill_identity(rows.slice(0, row), call.op);
  if (is_exclusive && call.custom != nullptr && members_.self == 0) output = output.slice(0, 0);
  View results =
      output.count() == spare.count() && output.dtype() == spare.dtype() ? output : spare;
  Collective collective = Collective::all_to_all;
  if (!scans(call.collective)) {
    collective = call.root != kNobody ? Collective::gather : Collective::all_gather;
    if (!call.needs_peers(members_.self)) results = spare.slice(0, 0);
  }
  const View sent = scans(call.collective) ? rows.slice(is_exclusive ? 0 : row, size * row)
                                           : rows.slice(size * row, row);
  const Call part = part_of(call, collective, sent, results);
  co_await run_part(part);
  copy(results.slice(0, output.count()), output);
}

Coroutine Composer::swap_in_place(const Call& call) {
  co_await compare(call);
  const std::size_t size = members_.size();
  const Slices slices = call.output_slices(members_.size());
  const std::size_t longest = row_length(slices.longest(), 2 * size, call.input.dtype());
  const View memory = scratch(2 * size * longest, call.input.dtype());
  for (std::size_t done = 0; done < slices.longest(); done += longest) {
    const std::size_t row = std::min(longest, slices.longest() - done);
    const bool is_whole = row == slices.longest();
    const View sent = memory.slice(0, size * row);
    const View received = is_whole ? call.output : memory.slice(size * row, size * row);
    pack_slices(call, done, sent);
    const Call part = part_of(call, Collective::all_to_all, sent, received);
    co_await run_part(part);
    for (int member = 0; member < members_.size() && !is_whole; ++member)
      copy(received.slice(member * row, row), slices.of(call.output, member, done, row));
  }
}

}  // namespace meshard::detail
