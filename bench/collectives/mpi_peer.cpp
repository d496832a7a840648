#include <climits>
#include <numeric>

#include "comm/bootstrap/mpi_calls.hpp"
#include "kernels/host/kernels.hpp"
#include "peer.hpp"

namespace meshard::bench {
namespace {

MPI_Datatype mpi_type(DType dtype) {
  switch (dtype) {
    case DType::f64: return MPI_DOUBLE;
    case DType::f32: return MPI_FLOAT;
    case DType::i8: return MPI_INT8_T;
    case DType::i32: return MPI_INT32_T;
    case DType::u32: return MPI_UINT32_T;
    case DType::i64: return MPI_INT64_T;
    case DType::u64: return MPI_UINT64_T;
    case DType::c64: return MPI_C_FLOAT_COMPLEX;
    case DType::c128: return MPI_C_DOUBLE_COMPLEX;
    default: return size_of(dtype) == 2 ? MPI_UINT16_T : MPI_UINT8_T;
  }
}

MPI_Op mpi_op(Op op) {
  switch (op) {
    case Op::prod: return MPI_PROD;
    case Op::min: return MPI_MIN;
    case Op::max: return MPI_MAX;
    default: return MPI_SUM;
  }
}

class MpiPeer final : public Peer {
 public:
  [[nodiscard]] std::string version() const override { return ""; }
  [[nodiscard]] bool adds_sixteen_bits() const override { return false; }

  bool prepare(const Job& job) override {
    if (job.whole > INT_MAX) return false;
    if (job.options.redistributes) return describe_tiles(job);
    counts_.assign(job.counts.begin(), job.counts.end());
    starts_.resize(counts_.size());
    if (job.slice < job.whole)
      std::exclusive_scan(counts_.begin(), counts_.end(), starts_.begin(), 0);
    return true;
  }

  void run(const Job& job, ConstView input, View output) override {
    detail::check_mpi(call(job, input, output), name_of(job.collective));
  }

  void convert(ConstView input, View output, int divisor) override {
    const std::array terms = {input.data()};
    if (divisor == 1) {
      // MPI reads it straight back, so it stays in the cache wherever that may hold it.
      kernels::host::cast(input, output, kernels::host::stores_for(output.bytes() / 4));
    } else {
      kernels::host::reduce({terms, input.dtype(), output, static_cast<double>(divisor)});
    }
  }

 private:
  /// A subarray type for each rank's tile of the rows, and for each one's of the columns.
  bool describe_tiles(const Job& job) {
    if (job.slice == 0) return false;
    for (MPI_Datatype& type : tiles_) MPI_Type_free(&type);
    tiles_.clear();
    const std::array tile = {static_cast<int>(job.tile_rows), static_cast<int>(job.tile_columns)};
    const Options& options = job.options;
    const DType dtype =
        size_of(options.dtype) < size_of(options.out_dtype) ? options.dtype : options.out_dtype;
    for (const int dim : {1, 0}) {
      std::array band = tile;
      band[dim] *= job.size;
      for (std::array start = {0, 0}; start[dim] < band[dim]; start[dim] += tile[dim]) {
        MPI_Type_create_subarray(2, band.data(), tile.data(), start.data(), MPI_ORDER_C,
                                 mpi_type(dtype), &tiles_.emplace_back());
        MPI_Type_commit(&tiles_.back());
      }
    }
    counts_.assign(job.size, 1);
    starts_.assign(job.size, 0);
    return true;
  }

  [[nodiscard]] int call(const Job& job, ConstView input, View output) const {
    MPI_Comm all = MPI_COMM_WORLD;
    MPI_Datatype type = mpi_type(input.dtype());
    MPI_Op op = mpi_op(job.options.op);
    const bool in_place = detail::overlap(input, output);
    const void* from = in_place ? MPI_IN_PLACE : input.data();
    void* to = output.data();
    const auto count = static_cast<int>(job.slice);
    const int root = job.options.root;
    const int* counts = counts_.data();
    const int* starts = starts_.data();
    if (job.options.redistributes) {
      return MPI_Alltoallw(from, counts, starts, tiles_.data(), to, counts, starts,
                           &tiles_[job.size], all);
    }
    switch (job.collective) {
      using enum Collective;
      case all_reduce: return MPI_Allreduce(from, to, count, type, op, all);
      case reduce: return MPI_Reduce(from, to, count, type, op, root, all);
      case reduce_scatter: return MPI_Reduce_scatter_block(from, to, count, type, op, all);
      case reduce_scatter_v: return MPI_Reduce_scatter(from, to, counts, type, op, all);
      case scan: return MPI_Scan(from, to, count, type, op, all);
      case exclusive_scan: return MPI_Exscan(from, to, count, type, op, all);
      case gather_v:
        return MPI_Gatherv(from, counts[job.rank], type, to, counts, starts, type, root, all);
      case scatter_v:
        return MPI_Scatterv(from, counts, starts, type, to, counts[job.rank], type, root, all);
      case all_gather: return MPI_Allgather(from, count, type, to, count, type, all);
      case all_gather_v:
        return MPI_Allgatherv(from, counts[job.rank], type, to, counts, starts, type, all);
      case gather: return MPI_Gather(from, count, type, to, count, type, root, all);
      case broadcast: return MPI_Bcast(to, count, type, root, all);
      case scatter: return MPI_Scatter(from, count, type, to, count, type, root, all);
      case all_to_all: return MPI_Alltoall(from, count, type, to, count, type, all);
      case all_to_all_v:
        return MPI_Alltoallv(from, counts, starts, type, to, counts, starts, type, all);
      case barrier: return MPI_Barrier(all);
      case exchange:
        return MPI_Sendrecv(from, count, type, job.to, 0, to, count, type, job.from, 0, all,
                            MPI_STATUS_IGNORE);
      default:
        if (job.to != kNobody) return MPI_Send(from, count, type, job.to, 0, all);
        if (job.from == kNobody) return MPI_SUCCESS;
        return MPI_Recv(to, count, type, job.from, 0, all, MPI_STATUS_IGNORE);
    }
  }

  std::vector<int> counts_;
  std::vector<int> starts_;
  std::vector<MPI_Datatype> tiles_;
};

}  // namespace

std::unique_ptr<Peer> make_mpi_peer() { return std::make_unique<MpiPeer>(); }

}  // namespace meshard::bench
