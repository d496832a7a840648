// A GPU job whose last rank never makes its call: lost-gpu-rank-job WHAT_THE_OTHERS_DO.
// lost_gpu_rank_test.cpp runs it in the simulator, and ci/gpu on real GPUs.

#include <iostream>
#include <thread>

#include "meshard/cuda.hpp"
#include "meshard/meshard.hpp"
#include "support/machine.hpp"

namespace {

namespace ms = meshard;

// More than CUDA's queue of launches holds.
constexpr int kManyCalls = 3000;

void lose_a_rank(const ms::Context& context, std::string_view behaviour) {
  const ms::Group world = context.world();
  const ms::Buffer values = world.allocate(1024, ms::DType::f32, {.symmetric = true});
  const ms::Stream stream = context.make_stream("compute");
  // With MESHARD_GPU_PEERS, an ordered sum starts with a barrier.
  const ms::SumOrder order =
      behaviour.ends_with("in-order") ? ms::SumOrder::ordered : ms::SumOrder::automatic;
  const auto sum = [&] { world.all_reduce(values, values, {.stream = stream, .order = order}); };
  ms::Graph graph;
  if (behaviour.starts_with("launch-a-graph")) {
    graph = context.capture(stream, "sum", sum);
  } else {
    sum();
    stream.synchronize();
  }
  if (context.rank() == context.size() - 1) std::this_thread::sleep_for(std::chrono::minutes(5));

  if (behaviour == "block-the-watchdog-of-a-patient-group")
    world.set_timeout(std::chrono::seconds(12));
  // As behind an NVSwitch, where NCCL waits for the node's ranks and ignores a revoke.
  if (behaviour == "stay-in-nccl") ms::test::hang_next("ncclAllReduce");
  for (int call = 0; call < (behaviour == "fill-the-queue" ? kManyCalls : 1); ++call) {
    graph ? graph.launch() : sum();
  }
  if (behaviour.starts_with("block-the-watchdog")) ms::test::hang_next("cudaEventQuery");
  if (behaviour.ends_with("of-a-patient-group")) {
    std::this_thread::sleep_for(std::chrono::seconds(8));
    std::cout << "outlived the context's timeout\n" << std::flush;
  }
  static_cast<void>(cudaStreamSynchronize(ms::cuda::native(stream)));
  if (behaviour == "wait-in-mpi") MPI_Barrier(MPI_COMM_WORLD);
  stream.synchronize();
}

}  // namespace

// NOLINTNEXTLINE(bugprone-exception-escape): ms::run catches what its body throws.
int main(int argc, char** argv) {
  if (argc != 2) return 2;
  const std::string_view behaviour = argv[1];
  if (behaviour == "plain-init") MPI_Init(&argc, &argv);
  return ms::run(argc, argv, [&](const ms::Context& context) { lose_a_rank(context, behaviour); },
                 {.device = ms::Device::cuda, .gpu_staging_bytes = 65536});
}
