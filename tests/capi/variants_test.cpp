// Scans, the ops beyond sums, slices of any length, and messages with tags.

#include <numeric>

#include "capi/helpers.hpp"

namespace meshard::test {
namespace {

using CountList = std::vector<std::size_t>;

/// Each test runs with the blocking calls, and with the non-blocking ones.
class CVariants : public WithCContext, public testing::WithParamInterface<bool> {
 protected:
  CVariants() {
    std::iota(counts.begin(), counts.end(), 0);
    for (int member = size - 1; member >= 0; --member) {
      placed.insert(placed.end(), 2, -1);
      backwards[member] = placed.size() / 2;
      placed.insert(placed.end(), 2 * counts[member], static_cast<float>(member));
      packed.insert(packed.begin(), counts[member], static_cast<float>(member));
    }
  }

  /// Takes a call's two forms, and its arguments after the group.
  template <class Blocking, class Nonblocking, class... Arguments>
  meshard_status call(Blocking* blocking, Nonblocking* nonblocking, Arguments... arguments) {
    if (!GetParam()) return blocking(world, arguments...);
    meshard_request* request = nullptr;
    meshard_status status = nonblocking(world, arguments..., &request);
    if (status == MESHARD_OK) status = meshard_request_wait(request);
    meshard_request_destroy(request);
    return status;
  }

  meshard_status all_reduce(meshard_view values, meshard_op op) {
    return call(meshard_all_reduce, meshard_iall_reduce, values, values, op, &options);
  }

  /// Reduces one element of any dtype, on the context's device.
  template <class T>
  T reduced(T value, meshard_dtype dtype, meshard_op op) {
    meshard_buffer* buffer = nullptr;
    meshard_view view = meshard_no_view();
    EXPECT_OK(meshard_context_allocate(context, 1, dtype, &buffer));
    EXPECT_OK(meshard_buffer_view(kept(buffer, meshard_buffer_destroy), &view));
    EXPECT_EQ(meshard_dtype_size(dtype), sizeof(T));
    EXPECT_OK(meshard_cast(meshard_host_view(&value, 1, dtype), view, nullptr));
    EXPECT_OK(all_reduce(view, op));
    EXPECT_OK(meshard_cast(view, meshard_host_view(&value, 1, dtype), nullptr));
    return value;
  }

  template <class Pair>
  void check_locations(meshard_dtype dtype) {
    using Value = decltype(Pair::value);
    const Pair least = reduced(Pair{static_cast<Value>(-rank), 10 + rank}, dtype, MESHARD_MIN);
    EXPECT_EQ(least.value, static_cast<Value>(-last));
    EXPECT_EQ(least.index, 10 + last);
    EXPECT_EQ(reduced(Pair{3, 20 - rank}, dtype, MESHARD_MAX).index, 20 - last);
  }

  /// 1 + 2 + ... + count
  static int triangle(int count) { return count * (count + 1) / 2; }

  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  int last = size - 1;
  int next = (rank + 1) % size;
  int previous = (rank + last) % size;

  /// Rank r's slice has r records, so that one is empty.
  CountList counts = CountList(size);
  /// These put the slices in reverse order, with a gap before each.
  CountList backwards = CountList(size);
  /// Slices that hold their rank: side by side, and in records of 2 at those displacements.
  Floats packed;
  Floats placed;
};

INSTANTIATE_TEST_SUITE_P(, CVariants, testing::Bool(),
                         [](const testing::TestParamInfo<bool>& form) {
                           return std::string(form.param ? "Nonblocking" : "Blocking");
                         });

TEST_P(CVariants, Scan) {
  const meshard_view input = put(repeated(3, rank + 1));
  const meshard_view output = put(repeated(3, -1));
  EXPECT_OK(call(meshard_scan, meshard_iscan, input, output, MESHARD_SUM, nullptr));
  EXPECT_EQ(floats_in(output), repeated(3, triangle(rank + 1)));
  EXPECT_OK(
      call(meshard_exclusive_scan, meshard_iexclusive_scan, input, output, MESHARD_SUM, nullptr));
  EXPECT_EQ(floats_in(output), repeated(3, triangle(rank)));
  EXPECT_OK(call(meshard_scan, meshard_iscan, input, input, MESHARD_MIN, nullptr));
  EXPECT_EQ(floats_in(input), repeated(3, 1));
  EXPECT_TRUE(is_refusal(call(meshard_scan, meshard_iscan, input, output, MESHARD_AVG, nullptr),
                         {"a scan has no avg"}));
}

TEST_P(CVariants, MultiplyInputsByAFactor) {
  const double factor = rank + 1;
  options.factor = &factor;
  const meshard_view ones = put(repeated(size, 1));
  const meshard_view each = zeros(size);
  EXPECT_OK(call(meshard_all_reduce, meshard_iall_reduce, ones, each, MESHARD_SUM, &options));
  EXPECT_EQ(floats_in(each), repeated(size, triangle(size)));
  EXPECT_OK(call(meshard_scan, meshard_iscan, ones, each, MESHARD_SUM, &options));
  EXPECT_EQ(floats_in(each), repeated(size, triangle(rank + 1)));
  EXPECT_OK(call(meshard_reduce, meshard_ireduce, ones, each, MESHARD_SUM, 0, &options));
  EXPECT_EQ(floats_in(each), repeated(size, triangle(rank == 0 ? size : rank + 1)));
  const meshard_view own = zeros(1);
  EXPECT_OK(
      call(meshard_reduce_scatter, meshard_ireduce_scatter, ones, own, MESHARD_SUM, &options));
  EXPECT_EQ(floats_in(own), repeated(1, triangle(size)));
  EXPECT_TRUE(is_refusal(all_reduce(each, MESHARD_MAX), {"a factor is for a sum or an average"}));

  options.record_size = 2;
  const meshard_view slice = zeros(2 * counts[rank]);
  EXPECT_OK(call(meshard_reduce_scatter_v, meshard_ireduce_scatter_v,
                 put(repeated(2 * packed.size(), 1)), slice, counts.data(), MESHARD_SUM, &options));
  EXPECT_EQ(floats_in(slice), repeated(slice.count, triangle(size)));
}

TEST_P(CVariants, ReduceBitsBoolsAndShortIntegers) {
  const int bit = 1 << rank;
  EXPECT_EQ(reduced(bit, MESHARD_I32, MESHARD_BIT_OR), (1 << size) - 1);
  EXPECT_EQ(reduced(~bit, MESHARD_I32, MESHARD_BIT_AND), -(1 << size));
  EXPECT_EQ(reduced(3 * bit, MESHARD_I32, MESHARD_BIT_XOR), (1 << size) + 1);
  EXPECT_EQ(reduced(2 * bit, MESHARD_I32, MESHARD_LOGICAL_AND), 1);
  EXPECT_EQ(reduced(rank == 0, MESHARD_BOOL, MESHARD_LOGICAL_AND), size == 1);
  EXPECT_TRUE(reduced(rank == last, MESHARD_BOOL, MESHARD_LOGICAL_OR));
  EXPECT_EQ(reduced(true, MESHARD_BOOL, MESHARD_LOGICAL_XOR), size % 2 == 1);
  EXPECT_EQ(reduced(std::int16_t{-1000}, MESHARD_I16, MESHARD_SUM), -1000 * size);
  EXPECT_EQ(reduced(static_cast<std::uint16_t>(32767 + rank), MESHARD_U16, MESHARD_MAX),
            32767 + last);
  EXPECT_TRUE(is_refusal(all_reduce(zeros(1), MESHARD_BIT_OR), {"bit_or takes integers or bool"}));
  EXPECT_TRUE(is_refusal(all_reduce(zeros(1), MESHARD_BIT_XOR + 1), {"the op is unknown"}));
}

TEST_P(CVariants, FindExtremesWithTheirLocations) {
  check_locations<meshard_located_f64>(MESHARD_LOCATED_F64);
  check_locations<meshard_located_f32>(MESHARD_LOCATED_F32);
  check_locations<meshard_located_i64>(MESHARD_LOCATED_I64);
  check_locations<meshard_located_i32>(MESHARD_LOCATED_I32);
}

struct DigitString {
  std::int64_t number;
  std::int64_t digits;
};

/// Associative, but it does not commute. `base` points to the base of the digits.
void append_digits(const void* left, void* right, std::size_t count, void* base) {
  for (std::size_t index = 0; index < count; ++index) {
    DigitString first = static_cast<const DigitString*>(left)[index];
    DigitString& second = static_cast<DigitString*>(right)[index];
    for (std::int64_t digit = 0; digit < second.digits; ++digit)
      first.number *= *static_cast<const int*>(base);
    second = {first.number + second.number, first.digits + second.digits};
  }
}

TEST_P(CVariants, ReduceStructsByACustomOp) {
  int base = 10;
  meshard_custom_op* op = nullptr;
  EXPECT_OK(meshard_custom_op_create(append_digits, sizeof(DigitString), &base, &op));
  options.custom = kept(op, meshard_custom_op_destroy);
  const auto digits_to = [](int count) {
    return std::stoll(std::string("123456789").substr(0, count));
  };
  DigitString string = {rank + 1, 1};
  const meshard_view bytes = meshard_host_view(&string, sizeof(string), MESHARD_BYTES);
  EXPECT_OK(all_reduce(bytes, MESHARD_SUM));
  EXPECT_EQ(string.number, digits_to(size));
  string = {rank + 1, 1};
  EXPECT_OK(call(meshard_scan, meshard_iscan, bytes, bytes, MESHARD_SUM, &options));
  EXPECT_EQ(string.number, digits_to(rank + 1));

  EXPECT_TRUE(is_refusal(all_reduce(bytes, MESHARD_MAX), {"takes no other op"}));
  EXPECT_TRUE(is_refusal(all_reduce(meshard_host_view(&string, 8, MESHARD_BYTES), MESHARD_SUM),
                         {"records have 16 bytes"}));
  options.custom = nullptr;
  EXPECT_TRUE(is_refusal(all_reduce(bytes, MESHARD_SUM), {"except by a custom op"}));
  EXPECT_TRUE(
      is_refusal(meshard_custom_op_create(nullptr, 8, nullptr, &op), {"`combine` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_custom_op_create(append_digits, 0, nullptr, &op), {"0 bytes"}));
  EXPECT_TRUE(
      is_refusal(meshard_custom_op_create(append_digits, 8, nullptr, nullptr), {"`op` is NULL"}));
}

TEST_P(CVariants, GatherAndScatterSlicesOfAnyLength) {
  const meshard_view own = put(repeated(rank, rank));
  const meshard_view all = rank == last ? zeros(packed.size()) : meshard_no_view();
  const std::size_t* const roots_counts = rank == last ? counts.data() : nullptr;
  EXPECT_OK(call(meshard_gather_v, meshard_igather_v, own, all, roots_counts, last, nullptr));
  if (rank == last) {
    EXPECT_EQ(floats_in(all), packed);
  }
  const meshard_view back = zeros(rank);
  EXPECT_OK(call(meshard_scatter_v, meshard_iscatter_v, all, back, roots_counts, last, nullptr));
  EXPECT_EQ(floats_in(back), repeated(rank, rank));
}

TEST_P(CVariants, DisplaceRecords) {
  const Floats own = repeated(2 * counts[rank], rank);
  const Floats gaps = repeated(placed.size(), -1);
  options.record_size = 2;
  options.output_displacements = backwards.data();
  meshard_view all = put(gaps);
  EXPECT_OK(call(meshard_gather_v, meshard_igather_v, put(own), all, counts.data(), 0, &options));
  EXPECT_EQ(floats_in(all), rank == 0 ? placed : gaps);
  all = put(gaps);
  EXPECT_OK(
      call(meshard_all_gather_v, meshard_iall_gather_v, put(own), all, counts.data(), &options));
  EXPECT_EQ(floats_in(all), placed);

  // Every rank is sent the same slice.
  const CountList sent(size, rank);
  const CountList starts(size, backwards[rank]);
  options.input_displacements = starts.data();
  all = put(gaps);
  EXPECT_OK(call(meshard_all_to_all_v, meshard_iall_to_all_v, put(placed), all, sent.data(),
                 counts.data(), &options));
  EXPECT_EQ(floats_in(all), placed);

  options.input_displacements = backwards.data();
  options.output_displacements = nullptr;
  const meshard_view back = zeros(own.size());
  EXPECT_OK(call(meshard_scatter_v, meshard_iscatter_v, all, back, counts.data(), 0, &options));
  EXPECT_EQ(floats_in(back), own);
}

TEST_P(CVariants, SwapInPlace) {
  const meshard_view row = put(sequence(size, 10 * rank));
  EXPECT_OK(call(meshard_all_to_all, meshard_iall_to_all, row, row, nullptr));
  EXPECT_EQ(floats_in(row), sequence(size, rank, 10));
}

TEST_P(CVariants, RefuseCountsAndDisplacementsThatCannotBeRight) {
  const meshard_view own = zeros(1);
  const meshard_view all = zeros(size);
  const auto gather = [&](const std::size_t* lengths) {
    return call(meshard_all_gather_v, meshard_iall_gather_v, own, all, lengths, &options);
  };
  const CountList ones(size, 1);
  EXPECT_TRUE(is_refusal(gather(nullptr), {"the counts of the output list 0 slices"}));
  EXPECT_TRUE(is_refusal(gather(CountList(size, SIZE_MAX).data()), {"was its count negative?"}));
  EXPECT_TRUE(is_refusal(gather(CountList(size, 2).data()),
                         {"its counts add up to " + std::to_string(2 * size)}));
  options.record_size = 100;
  EXPECT_TRUE(is_refusal(gather(ones.data()), {"no whole number of records of 100"}));
  options.record_size = 0;
  CountList starts(size, 100);
  options.output_displacements = starts.data();
  EXPECT_TRUE(is_refusal(gather(ones.data()), {"slice 0 of the output has the displacement 100"}));
  if (size == 1) return;
  std::ranges::fill(starts, 0);
  EXPECT_TRUE(is_refusal(gather(ones.data()), {"displacement 0, and so overlaps slice 0"}));
}

TEST_P(CVariants, RefuseOptionsThatACallHasNoUseFor) {
  const double factor = 2;
  meshard_custom_op* op = nullptr;
  EXPECT_OK(meshard_custom_op_create(append_digits, sizeof(DigitString), nullptr, &op));
  const auto refuses = [&]<class Field>(Field meshard_call_options::* field,
                                        std::type_identity_t<Field> value,
                                        const std::string& name) {
    meshard_call_options given = MESHARD_CALL_OPTIONS_INIT;
    given.*field = value;
    EXPECT_TRUE(is_refusal(call(meshard_barrier, meshard_ibarrier, &given),
                           {"barrier: the call has no use for the option `" + name + "`"}));
    // A program from before these fields has a shorter struct, and whatever follows it.
    given.struct_size = offsetof(meshard_call_options, factor);
    EXPECT_OK(call(meshard_barrier, meshard_ibarrier, &given));
  };
  refuses(&meshard_call_options::factor, &factor, "factor");
  refuses(&meshard_call_options::custom, kept(op, meshard_custom_op_destroy), "custom");
  refuses(&meshard_call_options::input_displacements, counts.data(), "input_displacements");
  refuses(&meshard_call_options::output_displacements, counts.data(), "output_displacements");
  refuses(&meshard_call_options::record_size, 2, "record_size");
  refuses(&meshard_call_options::send_tag, 1, "send_tag");
  refuses(&meshard_call_options::recv_tag, 1, "recv_tag");
}

TEST_P(CVariants, ExchangeWithTags) {
  const Floats own = repeated(2, rank);
  Floats got(2);
  const auto exchange = [&](int to, int from) {
    return call(meshard_exchange, meshard_iexchange, on_host(own), to, on_host(got), from,
                &options);
  };
  options.send_tag = 10 + rank;
  options.recv_tag = 10 + previous;
  EXPECT_OK(exchange(next, previous));
  EXPECT_EQ(got, repeated(2, previous));
  options.recv_tag = MESHARD_ANY_TAG;
  EXPECT_OK(exchange(previous, next));
  EXPECT_EQ(got, repeated(2, next));
  options.send_tag = -3;
  EXPECT_TRUE(is_refusal(exchange(next, previous), {"the tag of a send is -3"}));
  if (!on_gpu()) return;
  options.send_tag = 3;
  EXPECT_TRUE(is_refusal(
      call(meshard_exchange, meshard_iexchange, zeros(1), next, zeros(1), previous, &options),
      {"are for host memory"}));
}

TEST_P(CVariants, ReceiveMessagesByTheirTags) {
  NEEDS_RANKS(size > 1);
  const Floats first = repeated(2, rank);
  Floats got(2);
  const meshard_view output = meshard_host_view(got.data(), got.size(), MESHARD_F32);
  meshard_request* sending = nullptr;
  options.send_tag = 1;
  if (rank == 1) {
    EXPECT_OK(meshard_isend(world, on_host(first), 0, &options, &sending));
    options.send_tag = 2;
    EXPECT_OK(call(meshard_send, meshard_isend, on_host(repeated(2, 7)), 0, &options));
    meshard_request_destroy(sending);
  } else if (rank == 0) {
    options.send_tag = 0;
    options.recv_tag = 2;
    EXPECT_OK(call(meshard_recv, meshard_irecv, output, 1, &options));
    EXPECT_EQ(got, repeated(2, 7));
    options.recv_tag = 1;
    EXPECT_OK(call(meshard_recv, meshard_irecv, output, MESHARD_ANY_SOURCE, &options));
    EXPECT_EQ(got, repeated(2, 1));
  }
}

TEST_P(CVariants, ProbeForMessagesOfUnknownLength) {
  meshard_message_info info{};
  EXPECT_OK(meshard_try_probe(world, MESHARD_ANY_SOURCE, MESHARD_ANY_TAG, &info));
  EXPECT_EQ(info.source, MESHARD_NOBODY);
  EXPECT_OK(meshard_barrier(world, nullptr));
  if (rank > 0) {
    options.send_tag = 10 + rank;
    EXPECT_OK(meshard_send(world, on_host(repeated(2 * counts[rank], rank)), 0, &options));
    return;
  }
  const auto facts = [&] { return std::tuple(info.source, info.tag, info.count, info.dtype); };
  std::vector<int> seen(size);
  for (int message = 1; message < size; ++message) {
    EXPECT_OK(meshard_probe(world, MESHARD_ANY_SOURCE, MESHARD_ANY_TAG, &info));
    const int source = info.source;
    const std::size_t records = counts.at(source);
    const std::tuple waiting(source, 10 + source, 2 * records, meshard_dtype{MESHARD_F32});
    EXPECT_EQ(facts(), waiting);
    info = {};
    EXPECT_OK(meshard_try_probe(world, source, 10 + source, &info));
    EXPECT_EQ(facts(), waiting);

    info = {};
    options.recv_tag = 10 + source;
    options.record_size = 2;
    Floats room = repeated(2 * counts.size(), -1);
    const meshard_view output = meshard_host_view(room.data(), room.size(), MESHARD_F32);
    EXPECT_OK(
        call(meshard_recv_up_to, meshard_irecv_up_to, output, MESHARD_ANY_SOURCE, &options, &info));
    EXPECT_EQ(facts(), std::tuple(source, 10 + source, records, meshard_dtype{MESHARD_F32}));
    Floats expected = repeated(2 * records, source);
    expected.resize(room.size(), -1);
    EXPECT_EQ(room, expected);
    ++seen[source];
  }
  EXPECT_EQ(std::ranges::count(seen, 1), last);
}

TEST_P(CVariants, RefuseAReceiveOfUnknownLengthThatCannotReport) {
  const Floats room(1);
  EXPECT_TRUE(is_refusal(
      call(meshard_recv_up_to, meshard_irecv_up_to, on_host(room), next, nullptr, nullptr),
      {"recv_up_to: `info` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_probe(world, next, 0, nullptr), {"`info` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_try_probe(world, next, 0, nullptr), {"`info` is NULL"}));
}

using CUnknownCounts = WithCContext;

TEST_F(CUnknownCounts, AreReceived) {
  CountList sent(size);
  std::iota(sent.begin(), sent.end(), 10 * rank);
  CountList received(size);
  EXPECT_OK(meshard_receive_counts(world, sent.data(), received.data()));
  for (int member = 0; member < size; ++member) EXPECT_EQ(received[member], (10 * member) + rank);
  EXPECT_TRUE(is_refusal(meshard_receive_counts(world, sent.data(), nullptr),
                         {"`received_counts` is NULL"}));
  EXPECT_TRUE(is_refusal(meshard_receive_counts(world, nullptr, received.data()),
                         {"the counts of the input list 0 slices"}));
}

TEST_F(CUnknownCounts, AreFoundByAnAllToAll) {
  // Rank r sends the same r records to all, which follow one that nobody gets.
  const CountList sent(size, rank);
  const CountList starts(size, 1);
  Floats own = repeated(2 * (sent[0] + 1), rank);
  own[0] = own[1] = 99;
  Floats expected;
  for (int member = 0; member < size; ++member)
    expected.insert(expected.end(), std::size_t{2} * member, static_cast<float>(member));
  expected.insert(expected.end(), 3, -1);
  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  options.record_size = 2;
  options.input_displacements = starts.data();
  const meshard_view room = put(repeated(expected.size(), -1));
  CountList found(size);
  EXPECT_OK(meshard_all_to_all_v_up_to(world, put(own), room, sent.data(), found.data(), &options));
  EXPECT_EQ(floats_in(room), expected);
  for (int member = 0; member < size; ++member) EXPECT_EQ(found[member], member);
}

TEST_F(CUnknownCounts, NeedRoomAndTakeNoStream) {
  const CountList ones(size, 1);
  CountList found(size);
  const meshard_view input = zeros(size);
  const meshard_view room = zeros(size - 1);
  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  const auto swap = [&](std::size_t* output_counts) {
    return meshard_all_to_all_v_up_to(world, input, room, ones.data(), output_counts, &options);
  };
  EXPECT_TRUE(is_refusal(swap(found.data()), {"counts add up to " + std::to_string(size),
                                              "has room for " + std::to_string(size - 1)}));
  EXPECT_TRUE(is_refusal(swap(nullptr), {"`output_counts` is NULL"}));
  meshard_stream* stream = nullptr;
  EXPECT_OK(meshard_stream_create(context, "side", nullptr, &stream));
  options.stream = kept(stream, meshard_stream_destroy);
  EXPECT_TRUE(is_refusal(swap(found.data()), {"takes no stream"}));
  meshard_message_info info{};
  EXPECT_TRUE(is_refusal(meshard_recv_up_to(world, room, 0, &options, &info), {"takes no stream"}));
}

}  // namespace
}  // namespace meshard::test
