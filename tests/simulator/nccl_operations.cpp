// NCCL's collectives, sends and receives.

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <numeric>

#include "comm/transports/nccl/api.hpp"
#include "kernels/combine.hpp"
#include "kernels/cuda/numbers.cuh"
#include "kernels/with_type.hpp"
#include "simulator/communicator.hpp"

namespace meshard::sim {
namespace {

struct Elements {
  Elements(const void* buffer, std::size_t elements, ncclDataType_t type)
      : begin(static_cast<const std::byte*>(buffer)), count(elements) {
    while (detail::nccl_type(dtype) != type && dtype != DType::u64) {
      dtype = static_cast<DType>(static_cast<int>(dtype) + 1);
    }
    require(reinterpret_cast<std::uintptr_t>(buffer) % size_of(dtype) == 0,
            "NCCL was given a misaligned buffer");
  }

  [[nodiscard]] std::size_t bytes() const { return count * size_of(dtype); }
  [[nodiscard]] std::string text() const { return fmt::format("{} {}", count, name_of(dtype)); }
  [[nodiscard]] std::string read(int slice = 0) const {
    return {reinterpret_cast<const char*>(bytes_at(begin + (slice * bytes()))), bytes()};
  }
  void write(std::string_view data, int slice = 0) const {
    std::memcpy(bytes_at(begin + (slice * bytes())), data.data(), bytes());
  }

  const std::byte* begin;
  std::size_t count;
  DType dtype = DType::f64;
};

template <class Lane>
Lane combine_floats(ncclRedOp_t op, Lane left, Lane right) {
  if (op == ncclMin) return std::fmin(left, right);
  if (op == ncclMax) return std::fmax(left, right);
  return op == ncclProd ? left * right : left + right;
}

/// Rounds to T after each step, as NCCL's ring and tree do. Like them, min and max drop NaN.
template <class T>
void add_as(ncclRedOp_t op, std::string& sums, const std::string& terms) {
  for (std::size_t offset = 0; offset < sums.size(); offset += sizeof(T)) {
    T sum;
    T term;
    std::memcpy(&sum, &sums[offset], sizeof(T));
    std::memcpy(&term, &terms[offset], sizeof(T));
    if constexpr (std::is_integral_v<T>) {
      constexpr std::array kOps = {Op::sum, Op::prod, Op::max, Op::min};
      sum = kernels::combine_integers(kOps.at(op), sum, term);
    } else {
      using Lane = kernels::LaneFor<T, T>;
      sum = kernels::cuda::narrow<T>(
          combine_floats(op, kernels::cuda::widen<Lane>(sum), kernels::cuda::widen<Lane>(term)));
    }
    std::memcpy(&sums[offset], &sum, sizeof(T));
  }
}

/// Adds in an order that changes from call to call, but is the same on all ranks.
void finish_with_sum(Communicator& communicator, Meeting& meeting, Elements output,
                     ncclRedOp_t op) {
  std::vector<int> order(communicator.size);
  std::iota(order.begin(), order.end(), 0);
  const std::uint64_t seed = std::stoull(communicator.id.substr(communicator.id.find(' ')));
  std::shuffle(order.begin(), order.end(), std::mt19937_64(seed + ++communicator.sums));
  meeting.finish = [=](std::map<int, std::string>& terms) {
    std::string& sums = terms[order[0]];
    for (std::size_t turn = 1; turn < order.size(); ++turn) {
      const auto add = [&]<class T>(T) { add_as<T>(op, sums, terms[order[turn]]); };
      if (is_castable_float(output.dtype)) {
        kernels::with_float_type(output.dtype, add);
      } else {
        kernels::with_integer_type(output.dtype, add);
      }
    }
    output.write(sums);
  };
}

struct Transfer {
  Elements data;
  int peer;
  bool sends;
};

struct OpenGroup {
  int depth = 0;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
  std::vector<Transfer> transfers;
  bool had_a_call = false;  ///< Also one that failed.
};

thread_local OpenGroup open_group;

enum class Shape { gather, scatter, same, to_root, from_root };

/// Symmetric kernels ignore an abort before 2.29.7. From 2.29.3 on, the copy engines gather on
/// Blackwell, and always ignore it. NCCL takes these paths for some sizes, and the simulator for
/// all.
bool ignores_abort(const Communicator& communicator, Shape shape, Elements input, Elements output,
                   ncclRedOp_t op) {
  const auto in_window = [&](Elements elements) {
    const Registration* registration = communicator.registration_of(elements.begin);
    return registration != nullptr && registration->is_window;
  };
  const bool has_windows = simulated_nccl() < NCCL_VERSION(2, 29, 0)
                               ? in_window(input) && in_window(output)
                               : in_window(input) || in_window(output);
  const bool sums_floats = (shape == Shape::same || shape == Shape::scatter) && op == ncclSum &&
                           is_castable_float(input.dtype) && input.dtype != DType::f64;
  if (simulated_nccl() < NCCL_VERSION(2, 29, 7)) {
    return has_windows && (shape == Shape::gather || sums_floats);
  }
  return has_windows && shape == Shape::gather && state().machine.compute_capability >= 10;
}

/// For tests of whole programs, which cannot ask the simulator.
void log_buffers(const Communicator& communicator, std::string_view call, Elements input,
                 Elements output) {
  const auto registered_by = [&](Elements elements) {
    const Registration* registration = communicator.registration_of(elements.begin);
    if (registration == nullptr) return "unregistered";
    return registration->is_window ? "ncclCommWindowRegister" : "ncclCommRegister";
  };
  const auto number =
      std::ranges::distance(communicators().begin(),
                            std::ranges::find(communicators(), communicator.id, &Communicator::id));
  fmt::print("NCCL, communicator {}: {} from {} to {}\n", number, call, registered_by(input),
             registered_by(output));
}

ncclResult_t run_collective(const std::string& name, Shape shape, Elements input, Elements output,
                            ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream, int root = 0) {
  Communicator& communicator = communicator_of(comm);
  require(open_group.depth == 0, "{} inside a group is not simulated", name);
  require(op != ncclAvg, "{} with ncclAvg, which is biased in 16 bits", name);
  if (root < 0 || root >= communicator.size) return ncclInvalidArgument;
  if (input.count == 0) return ncclSuccess;
  const bool is_root = communicator.rank == root;
  const std::size_t slice = input.bytes();
  const Footprint from{input.begin, slice * (shape == Shape::scatter ? communicator.size : 1),
                       false};
  const Footprint to{output.begin,
                     shape == Shape::to_root && !is_root
                         ? 0
                         : slice * (shape == Shape::gather ? communicator.size : 1),
                     true};
  const std::size_t own = communicator.rank * slice;
  require(input.begin + from.bytes <= output.begin || output.begin + to.bytes <= input.begin ||
              input.begin + (shape == Shape::scatter ? own : 0) ==
                  output.begin + (shape == Shape::gather ? own : 0),
          "the buffers of {} overlap, but not as a call in place needs", name);

  Meeting meeting = communicator.with_all(fmt::format(
      "{} of {}, op {}, root {}, from {} to {}", name, input.text(), static_cast<int>(op), root,
      communicator.describe(input.begin, shape != Shape::gather, stream),
      communicator.describe(output.begin, shape != Shape::scatter, stream)));
  meeting.data_for = [=](int peer) { return input.read(shape == Shape::scatter ? peer : 0); };
  if (shape == Shape::gather) {
    meeting.finish = [=](std::map<int, std::string>& slices) {
      for (const auto& [peer, data] : slices) output.write(data, peer);
    };
  } else if (shape == Shape::from_root) {
    meeting.finish = [=](std::map<int, std::string>& data) { output.write(data[root]); };
  } else {
    finish_with_sum(communicator, meeting, output, op);
    if (shape == Shape::to_root && !is_root) meeting.finish = [](auto& /*data*/) {};
  }
  if (communicator.rank == 0 && std::getenv("TEST_LOG_NCCL") != nullptr) {
    log_buffers(communicator, name, input, output);
  }
  meeting.ignores_abort = ignores_abort(communicator, shape, input, output, op);
  communicator.connect_collective(name);
  return communicator.launch(name, stream, {from, to}, meeting);
}

ncclResult_t add_transfer(const Transfer& transfer, ncclComm_t comm, cudaStream_t stream) {
  require(open_group.depth > 0, "a send or receive outside a group is not simulated");
  require(open_group.transfers.empty() || (open_group.comm == comm && open_group.stream == stream),
          "a group of several communicators or streams is not simulated");
  if (transfer.peer < 0 || transfer.peer >= communicator_of(comm).size) return ncclInvalidArgument;
  open_group.comm = comm;
  open_group.stream = stream;
  open_group.transfers.push_back(transfer);
  return ncclSuccess;
}

/// Both ends list what goes up, from the lower rank to the higher, and what goes down.
std::string describe_transfers(const std::vector<Transfer>& transfers,
                               const Communicator& communicator, int peer, cudaStream_t stream) {
  const int rank = communicator.rank;
  std::string up;
  std::string down;
  for (const Transfer& each : transfers) {
    if (each.peer != peer) continue;
    (each.sends == (rank <= peer) ? up : down) +=
        fmt::format("{} {}; ", each.data.text(),
                    peer == rank ? "" : communicator.describe(each.data.begin, false, stream));
  }
  require(peer != rank || up == down, "sends to oneself lack their receives in the group");
  return fmt::format("transfers up: {}down: {}", up, down);
}

ncclResult_t run_transfers(const OpenGroup& group) {
  Communicator& communicator = communicator_of(group.comm);
  const std::vector<Transfer>& transfers = group.transfers;
  Meeting meeting;
  std::vector<Footprint> footprints;
  for (const Transfer& each : transfers) {
    for (const Footprint& other : footprints) {
      const auto* begin = static_cast<const std::byte*>(other.begin);
      require((each.sends && !other.writes) || each.data.begin >= begin + other.bytes ||
                  begin >= each.data.begin + each.data.bytes(),
              "the buffers of a group's transfers overlap");
    }
    footprints.push_back({each.data.begin, each.data.bytes(), !each.sends});
    meeting.terms[each.peer] = describe_transfers(transfers, communicator, each.peer, group.stream);
    communicator.connect_peer(each.peer, each.sends);
  }
  meeting.data_for = [transfers](int peer) {
    std::string data;
    for (const Transfer& each : transfers) {
      if (each.sends && each.peer == peer) data += each.data.read();
    }
    return data;
  };
  meeting.finish = [transfers](std::map<int, std::string>& data) {
    for (const Transfer& each : transfers) {
      if (each.sends) continue;
      each.data.write(data[each.peer]);
      data[each.peer].erase(0, each.data.bytes());
    }
  };
  return communicator.launch("ncclSend/ncclRecv", group.stream, footprints, meeting);
}

}  // namespace
}  // namespace meshard::sim

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
using namespace meshard::sim;

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, [&] {
    return run_collective("ncclAllGather", Shape::gather, {from, count, type}, {to, count, type},
                          ncclSum, comm, stream);
  });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, [&] {
    return run_collective("ncclReduceScatter", Shape::scatter, {from, count, type},
                          {to, count, type}, op, comm, stream);
  });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, [&] {
    return run_collective("ncclAllReduce", Shape::same, {from, count, type}, {to, count, type}, op,
                          comm, stream);
  });
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, [&] {
    return run_collective("ncclReduce", Shape::to_root, {from, count, type}, {to, count, type}, op,
                          comm, stream, root);
  });
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t comm, cudaStream_t stream) {
  return nccl_call(__func__, [&] {
    return run_collective("ncclBroadcast", Shape::from_root, {from, count, type}, {to, count, type},
                          ncclSum, comm, stream, root);
  });
}

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  open_group.had_a_call = true;
  return nccl_call(__func__,
                   [&] { return add_transfer({{from, count, type}, peer, true}, comm, stream); });
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  open_group.had_a_call = true;
  return nccl_call(__func__,
                   [&] { return add_transfer({{to, count, type}, peer, false}, comm, stream); });
}

ncclResult_t ncclGroupStart() {
  return nccl_call(__func__, [] {
    ++open_group.depth;
    return ncclSuccess;
  });
}

ncclResult_t ncclGroupEnd() {
  const Locked locked;
  if (open_group.depth == 0) return ncclInvalidUsage;
  if (--open_group.depth > 0) return ncclSuccess;
  const OpenGroup group = std::exchange(open_group, {});
  require(group.had_a_call || simulated_nccl() >= NCCL_VERSION(2, 29, 7),
          "before 2.29.7, an empty group leaks");
  return group.transfers.empty() ? ncclSuccess : run_transfers(group);
}
// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name)
