// Prints a sum over all ranks, and then why the argument "cuda" cannot be served, if it cannot.

#include <cstdio>
#include <meshard/meshard.hpp>

int main(int argc, char** argv) {
  const bool asks_for_cuda = argc > 1;
  return meshard::run(argc, argv, [&](meshard::Context& context) {
    std::vector<int> sum = {context.rank() + 1};
    context.world().all_reduce(sum, sum);
    if (context.rank() == 0) std::printf("sum %d\n", sum[0]);
    if (!asks_for_cuda) return;
    try {
      const meshard::Context on_gpus(MPI_COMM_WORLD, {.device = meshard::Device::cuda});
    } catch (const meshard::Error& error) {
      if (context.rank() == 0) std::printf("%s\n", error.what());
    }
  });
}
