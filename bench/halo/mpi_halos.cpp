#include <mpi.h>

#include <cstring>
#include <memory>

#include "comm/bootstrap/mpi_calls.hpp"
#include "peers.hpp"

namespace meshard::bench {
namespace {

/// A layer of cells, as two nested loops.
struct Layer {
  Layer(const Slab& slab, int dim, int index) {
    const std::array<std::ptrdiff_t, 3> strides = {
        std::ptrdiff_t{slab.extent[1] + 2} * (slab.extent[2] + 2), slab.extent[2] + 2, 1};
    const int outer = dim == 0 ? 1 : 0;
    const int inner = dim == 2 ? 1 : 2;
    first = slab.cells + (index * strides.at(dim)) + strides.at(outer) + strides.at(inner);
    rows = slab.extent.at(outer);
    length = slab.extent.at(inner);
    pitch = strides.at(outer);
    step = strides.at(inner);
  }

  [[nodiscard]] Layer packed_in(double* buffer) const {
    Layer dense = *this;
    dense.first = buffer;
    dense.pitch = length;
    dense.step = 1;
    return dense;
  }

  void copy_to(const Layer& to) const {
    for (int row = 0; row < rows; ++row) {
      const double* const source = first + (row * pitch);
      double* const target = to.first + (row * to.pitch);
      if (step == 1 && to.step == 1) {
        std::memcpy(target, source, length * sizeof(double));
      } else {
        for (int column = 0; column < length; ++column)
          target[column * to.step] = source[column * step];
      }
    }
  }

  double* first = nullptr;
  int rows = 0;
  int length = 0;
  std::ptrdiff_t pitch = 0;
  std::ptrdiff_t step = 0;
};

MPI_Datatype subarray(const Slab& slab, int dim, int index) {
  const std::array whole = {slab.extent[0] + 2, slab.extent[1] + 2, slab.extent[2] + 2};
  std::array part = slab.extent;
  std::array start = {1, 1, 1};
  part.at(dim) = 1;
  start.at(dim) = index;
  MPI_Datatype type = MPI_DATATYPE_NULL;
  MPI_Type_create_subarray(3, whole.data(), part.data(), start.data(), MPI_ORDER_C, MPI_DOUBLE,
                           &type);
  MPI_Type_commit(&type);
  return type;
}

/// All cells that move one way along one dimension.
struct Shift {
  int to;
  int from;
  Layer sent;
  Layer received;
  MPI_Datatype sent_type;
  MPI_Datatype received_type;
  std::vector<double> outgoing = std::vector<double>(std::size_t{1} * sent.rows * sent.length);
  std::vector<double> incoming = outgoing;
};

class MpiHalo {
 public:
  explicit MpiHalo(const Slab& slab) : cells_(slab.cells), rank_(detail::rank_in(MPI_COMM_WORLD)) {
    const int size = detail::ranks_in(MPI_COMM_WORLD);
    for (int dim = 0; dim < 3; ++dim) {
      if (dim != slab.cut && !slab.periodic.at(dim)) continue;
      const auto neighbor = [&](int step) {
        if (dim != slab.cut) return rank_;
        const int other = (rank_ + step + size) % size;
        return slab.periodic.at(dim) || other == rank_ + step ? other : MPI_PROC_NULL;
      };
      for (const int step : {-1, 1}) {
        const int last = slab.extent.at(dim);
        const int sent = step < 0 ? 1 : last;
        const int received = step < 0 ? last + 1 : 0;
        shifts_.push_back({neighbor(step), neighbor(-step), Layer(slab, dim, sent),
                           Layer(slab, dim, received), subarray(slab, dim, sent),
                           subarray(slab, dim, received)});
      }
    }
  }
  MpiHalo(const MpiHalo&) = delete;
  MpiHalo& operator=(const MpiHalo&) = delete;
  ~MpiHalo() {
    for (Shift& shift : shifts_) {
      MPI_Type_free(&shift.sent_type);
      MPI_Type_free(&shift.received_type);
    }
  }

  void with_types() {
    int posted = 0;
    for (int tag = 0; const Shift& shift : shifts_)
      MPI_Irecv(cells_, 1, shift.received_type, shift.from, tag++, MPI_COMM_WORLD,
                &requests_[posted++]);
    for (int tag = 0; const Shift& shift : shifts_)
      MPI_Isend(cells_, 1, shift.sent_type, shift.to, tag++, MPI_COMM_WORLD, &requests_[posted++]);
    MPI_Waitall(posted, requests_.data(), MPI_STATUSES_IGNORE);
  }

  void by_hand() {
    const auto is_other = [&](int peer) { return peer != rank_ && peer != MPI_PROC_NULL; };
    int posted = 0;
    for (int tag = 0; Shift & shift : shifts_) {
      ++tag;
      if (!is_other(shift.from)) continue;
      MPI_Irecv(shift.incoming.data(), static_cast<int>(shift.incoming.size()), MPI_DOUBLE,
                shift.from, tag, MPI_COMM_WORLD, &requests_[posted++]);
    }
    for (int tag = 0; Shift & shift : shifts_) {
      ++tag;
      if (!is_other(shift.to)) continue;
      shift.sent.copy_to(shift.sent.packed_in(shift.outgoing.data()));
      MPI_Isend(shift.outgoing.data(), static_cast<int>(shift.outgoing.size()), MPI_DOUBLE,
                shift.to, tag, MPI_COMM_WORLD, &requests_[posted++]);
    }
    for (const Shift& shift : shifts_) {
      if (shift.to == rank_) shift.sent.copy_to(shift.received);
    }
    MPI_Waitall(posted, requests_.data(), MPI_STATUSES_IGNORE);
    for (Shift& shift : shifts_) {
      if (is_other(shift.from))
        shift.received.packed_in(shift.incoming.data()).copy_to(shift.received);
    }
  }

 private:
  double* cells_;
  int rank_;
  std::vector<Shift> shifts_;
  std::array<MPI_Request, 12> requests_{};
};

}  // namespace

std::vector<Runner> mpi_halos(const Slab& slab) {
  const auto halo = std::make_shared<MpiHalo>(slab);
  return {{"mpi_subarray", [halo] { halo->with_types(); }},
          {"mpi_packed", [halo] { halo->by_hand(); }}};
}

}  // namespace meshard::bench
