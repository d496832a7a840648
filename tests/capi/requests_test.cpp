// Non-blocking calls, and cancelling work.

#include "capi/helpers.hpp"

namespace meshard::test {
namespace {

class CRequests : public WithCContext {
 protected:
  /// Takes the status of a call that has set `request`. Returns what the call wrote to `output`.
  Floats finish(meshard_status status, meshard_view output) {
    EXPECT_OK(status);
    EXPECT_OK(meshard_request_wait(request));
    meshard_request_destroy(std::exchange(request, nullptr));
    return floats_in(output);
  }

  meshard_stream* make_stream() {
    meshard_stream* stream = nullptr;
    EXPECT_OK(meshard_stream_create(context, "side", nullptr, &stream));
    return kept(stream, meshard_stream_destroy);
  }

  meshard_request* request = nullptr;
  int sum_of_ranks = size * (size - 1) / 2;
};

/// A callback and a release function, which append to the std::string that they are given.
void log_status(meshard_status status, const char* message, void* log) {
  *static_cast<std::string*>(log) += std::string(meshard_status_name(status)) + ": " + message;
}
void log_release(void* log) { *static_cast<std::string*>(log) += "released"; }

TEST_F(CRequests, Reduce) {
  const meshard_view input = put(sequence(size, rank));
  const meshard_view all = zeros(size);
  EXPECT_EQ(finish(meshard_iall_reduce(world, input, all, MESHARD_MAX, nullptr, &request), all),
            sequence(size, size - 1));
  EXPECT_EQ(
      finish(meshard_ireduce(world, input, all, MESHARD_MIN, size - 1, nullptr, &request), all),
      sequence(size, rank == size - 1 ? 0 : size - 1));
  const meshard_view own = put({100});
  meshard_call_options adding = MESHARD_CALL_OPTIONS_INIT;
  adding.accumulate = 1;
  EXPECT_EQ(finish(meshard_ireduce_scatter(world, input, own, MESHARD_SUM, &adding, &request), own),
            repeated(1, 100 + (size * rank) + sum_of_ranks));
  std::vector<std::size_t> counts(size);
  counts[0] = size;
  const meshard_view first = zeros(counts[rank]);
  EXPECT_EQ(finish(meshard_ireduce_scatter_v(world, input, first, counts.data(), MESHARD_MAX,
                                             nullptr, &request),
                   first),
            sequence(counts[rank], size - 1));
}

TEST_F(CRequests, Move) {
  const meshard_view own = put(sequence(1, rank));
  const meshard_view row = put(sequence(size, 10 * rank));
  const meshard_view one = zeros(1);
  const meshard_view all = zeros(size);
  const int last = size - 1;
  const std::vector<std::size_t> ones(size, 1);
  EXPECT_EQ(finish(meshard_igather(world, own, all, last, nullptr, &request), all),
            sequence(size, 0, rank == last ? 1 : 0));
  EXPECT_EQ(finish(meshard_iall_gather(world, own, all, nullptr, &request), all), sequence(size));
  EXPECT_EQ(finish(meshard_iall_to_all(world, row, all, nullptr, &request), all),
            sequence(size, rank, 10));
  EXPECT_EQ(finish(meshard_iall_gather_v(world, own, all, ones.data(), nullptr, &request), all),
            sequence(size));
  EXPECT_EQ(finish(meshard_iscatter(world, row, one, last, nullptr, &request), one),
            sequence(1, (10 * last) + rank));
  EXPECT_EQ(finish(meshard_ibroadcast(world, own, one, last, nullptr, &request), one),
            sequence(1, last));
  const std::vector<std::size_t> sent(size, rank == 0 ? 1 : 0);
  std::vector<std::size_t> received(size);
  received[0] = 1;
  const meshard_view from_first = rank == 0 ? row : zeros(0);
  EXPECT_EQ(finish(meshard_iall_to_all_v(world, from_first, one, sent.data(), received.data(),
                                         nullptr, &request),
                   one),
            sequence(1, rank));
  finish(meshard_ibarrier(world, nullptr, &request), one);

  NEEDS_RANKS(size > 1);
  const int left = (rank + last) % size;
  const int right = (rank + 1) % size;
  EXPECT_EQ(finish(meshard_iexchange(world, own, right, one, left, nullptr, &request), one),
            sequence(1, left));
  meshard_request* receive = nullptr;
  EXPECT_OK(meshard_irecv(world, one, right, nullptr, &receive));
  finish(meshard_isend(world, own, left, nullptr, &request), own);
  meshard_request_destroy(receive);
  EXPECT_EQ(floats_in(one), sequence(1, right));
}

TEST_F(CRequests, Redistribute) {
  const meshard_tensor* rows = matrix("x,-");
  const meshard_tensor* columns = matrix("-,x");
  EXPECT_OK(meshard_tensor_scatter(rows, on_host(sequence(15)), 0));
  meshard_redistribution* plan = nullptr;
  EXPECT_OK(meshard_redistribution_create(rows, columns, nullptr, &plan));
  EXPECT_OK(meshard_redistribution_irun(plan, rows, columns, nullptr, &request));
  meshard_redistribution_destroy(plan);
  meshard_request_destroy(request);
  EXPECT_EQ(whole_of(columns), sequence(15));
}

TEST_F(CRequests, StartAfterAStreamAndGiveAnEventForIt) {
  const meshard_view value = put({1});
  const meshard_stream* stream = make_stream();
  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  options.stream = stream;
  meshard_event* done = nullptr;
  EXPECT_OK(meshard_all_reduce(world, value, value, MESHARD_SUM, &options));
  EXPECT_OK(meshard_iall_reduce(world, value, value, MESHARD_SUM, &options, &request));
  EXPECT_OK(meshard_request_event(kept(request, meshard_request_destroy), &done));
  EXPECT_OK(meshard_stream_wait(stream, kept(done, meshard_event_destroy)));
  EXPECT_OK(meshard_stream_synchronize(stream));
  int complete = 0;
  EXPECT_OK(meshard_request_test(request, &complete));
  EXPECT_EQ(complete, 1);
  EXPECT_EQ(floats_in(value), repeated(1, size * size));
}

TEST_F(CRequests, KeepMemoryUntilTheirCallbacksHaveRun) {
  const meshard_view sum = zeros(100'000);
  meshard_buffer* buffer = nullptr;
  meshard_view input = meshard_no_view();
  EXPECT_OK(meshard_context_allocate(context, sum.count, MESHARD_F32, &buffer));
  EXPECT_OK(meshard_buffer_view(buffer, &input));
  EXPECT_OK(meshard_cast(on_host(repeated(sum.count, rank)), input, nullptr));
  // The last rank starts late, so that the others' calls are pending while they let go of them.
  const bool is_late = rank == size - 1 || on_gpu();
  if (is_late) MPI_Barrier(MPI_COMM_WORLD);
  std::string log;
  EXPECT_OK(meshard_iall_reduce(world, input, sum, MESHARD_SUM, nullptr, &request));
  EXPECT_OK(meshard_request_keep_buffer(request, buffer));
  meshard_buffer_destroy(buffer);
  EXPECT_OK(meshard_request_then(request, log_status, &log));
  EXPECT_OK(meshard_request_keep(request, log_release, &log));
  if (!is_late) {
    int complete = 1;
    EXPECT_OK(meshard_request_test(request, &complete));
    EXPECT_EQ(complete, 0);
    EXPECT_EQ(log, "");
    MPI_Barrier(MPI_COMM_WORLD);
  }
  EXPECT_EQ(finish(MESHARD_OK, sum), repeated(sum.count, sum_of_ranks));
  EXPECT_EQ(log, "ok: released");
}

TEST_F(CRequests, ThatAreDetachedGoOnUntilTheContextEnds) {
  const Floats value = repeated(1, rank);
  if (rank == 0) MPI_Barrier(MPI_COMM_WORLD);
  std::string log;
  EXPECT_OK(
      meshard_iall_reduce(world, on_host(value), on_host(value), MESHARD_SUM, nullptr, &request));
  EXPECT_OK(meshard_request_keep(request, log_release, &log));
  EXPECT_OK(meshard_request_detach(request));
  meshard_request_destroy(request);
  if (rank != 0) MPI_Barrier(MPI_COMM_WORLD);
  EXPECT_OK(meshard_context_close(context));
  EXPECT_EQ(value, repeated(1, sum_of_ranks));
  EXPECT_EQ(log, "released");
}

TEST_F(CRequests, MayBeDestroyedByTheirOwnCallback) {
  const auto destroy = [](meshard_status /*status*/, const char* /*message*/, void* place) {
    meshard_request_destroy(std::exchange(*static_cast<meshard_request**>(place), nullptr));
  };
  EXPECT_OK(meshard_ibarrier(world, nullptr, &request));
  EXPECT_OK(meshard_request_wait(request));
  EXPECT_OK(meshard_request_then(request, destroy, static_cast<void*>(&request)));
  EXPECT_EQ(request, nullptr);
}

TEST_F(CRequests, SayWhatIsWrongWithAnArgument) {
  int complete = 0;
  EXPECT_OK(meshard_request_test(nullptr, &complete));
  EXPECT_EQ(complete, 1);
  std::string log;
  EXPECT_TRUE(is_refusal(meshard_request_keep(nullptr, log_release, &log),
                         {"meshard_request_keep: `request` is NULL"}));
  EXPECT_EQ(log, "");
  EXPECT_TRUE(is_refusal(meshard_ibarrier(world, nullptr, nullptr),
                         {"meshard_ibarrier: `request` is NULL"}));
  const meshard_view one = zeros(1);
  EXPECT_TRUE(is_refusal(MESHARD_HERE(meshard_ibroadcast(world, one, one, -1, nullptr, &request)),
                         {"at requests_test.cpp:"}));
  EXPECT_EQ(request, nullptr);
  EXPECT_OK(meshard_ibarrier(world, nullptr, &request));
  EXPECT_TRUE(is_refusal(meshard_request_then(request, nullptr, nullptr), {"`callback` is NULL"}));
  meshard_request_destroy(request);
}

/// Cancelled work fails its context, so these tests cannot close theirs.
class CCancel : public CRequests {
 protected:
  ~CCancel() override {
    MPI_Barrier(MPI_COMM_WORLD);
    EXPECT_OK(meshard_context_fail(context, nullptr));
  }
};

TEST_F(CCancel, ARequestTellsItsCallbackAndReleasesItsMemory) {
  NEEDS_RANKS(size > 1);
  const meshard_view value = zeros(1);
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank != 0) return;
  std::string log;
  EXPECT_OK(meshard_irecv(world, value, 1, nullptr, &request));
  EXPECT_OK(meshard_request_keep(request, log_release, &log));
  EXPECT_OK(meshard_request_then(request, log_status, &log));
  EXPECT_OK(meshard_request_cancel(request));
  EXPECT_TRUE(log.starts_with("cancelled: ") && log.ends_with("released")) << log;
  EXPECT_TRUE(mentions(log, {"request was cancelled"}));
  EXPECT_TRUE(
      gives(meshard_request_wait(request), MESHARD_ERROR_CANCELLED, {"request was cancelled"}));
  meshard_request_destroy(request);
}

TEST_F(CCancel, AStreamDropsItsWork) {
  NEEDS_RANKS(size > 1);
  const meshard_view value = zeros(1);
  meshard_call_options options = MESHARD_CALL_OPTIONS_INIT;
  options.stream = make_stream();
  EXPECT_OK(meshard_all_reduce(world, value, value, MESHARD_SUM, nullptr));
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank != 0) return;
  EXPECT_OK(meshard_recv(world, value, 1, &options));
  EXPECT_OK(meshard_stream_cancel(options.stream));
  EXPECT_TRUE(gives(meshard_stream_synchronize(options.stream), MESHARD_ERROR_CANCELLED,
                    {"stream \"side\" was cancelled"}));
}

}  // namespace
}  // namespace meshard::test
