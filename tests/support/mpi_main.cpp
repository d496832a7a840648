// The main of every test program that runs under mpirun. All ranks run all tests; a test that
// fails on any rank fails on all, and rank 0 alone prints the usual report.

#include <gtest/gtest.h>
#include <mpi.h>

#include <cstdio>
#include <cstdlib>

namespace {

class MergeVerdicts final : public testing::EmptyTestEventListener {
 public:
  explicit MergeVerdicts(int rank) : rank_(rank) {}

  void OnTestPartResult(const testing::TestPartResult& part) override {
    if (rank_ == 0 || !part.failed() || merging_) return;
    std::printf("rank %d: %s:%d: %s\n", rank_, part.file_name() != nullptr ? part.file_name() : "?",
                part.line_number(), part.message());
    std::fflush(stdout);
  }

  // Listeners hear of a test's end in reverse order, so this comes before the verdict is printed.
  void OnTestEnd(const testing::TestInfo& test) override {
    int failures = test.result()->Failed() ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &failures, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    merging_ = true;
    if (failures > 0 && !test.result()->Failed()) {
      ADD_FAILURE() << "this test failed on " << failures << " other rank(s)";
    }
    merging_ = false;
  }

 private:
  int rank_;
  bool merging_ = false;
};

}  // namespace

int main(int argc, char** argv) {
  if (std::getenv("TEST_PLAIN_MPI_INIT") != nullptr) {
    MPI_Init(&argc, &argv);
  } else {
    int granted = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_MULTIPLE, &granted);
  }
  testing::InitGoogleTest(&argc, argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  testing::TestEventListeners& listeners = testing::UnitTest::GetInstance()->listeners();
  if (rank != 0) delete listeners.Release(listeners.default_result_printer());
  // The list of tests goes past the listeners, and the ranks' copies would run into each other.
  if (rank != 0 && GTEST_FLAG_GET(list_tests)) return MPI_Finalize();
  listeners.Append(new MergeVerdicts(rank));
  const int status = RUN_ALL_TESTS();
  MPI_Finalize();
  return status;
}
