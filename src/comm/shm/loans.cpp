#include "comm/shm/loans.hpp"

namespace meshard::detail {
namespace {

constexpr std::uint64_t kPrivateMemory = ~std::uint64_t{0};

}  // namespace

// The limits follow the chunk size, so that tests reach all paths with little data.
Loans::Loans(const Members& members, const Windows& windows, const SingleCopy& single_copy,
             std::size_t chunk_bytes)
    : members_(members),
      windows_(windows),
      single_copy_(single_copy),
      longest_copy_(chunk_bytes / 8),
      shortest_trial_(chunk_bytes / 4),
      shortest_loan_on_trial_(2 * chunk_bytes) {}

Location Loans::on_trial(const Call& call, ConstView view, std::size_t bytes_each,
                         CopyChoice& choice, CopyChoice::Trial& trial) const {
  if (bytes_each < shortest_loan_on_trial_) {
    trial = staging_trial(bytes_each, choice);
    return {};
  }
  Location location = in_window(view);
  // Unwinding may free an enqueued call's private memory before its stream can warn the peers.
  if (!location && single_copy_.works() && call.stream.empty()) {
    location = {.window = kPrivateMemory, .offset = reinterpret_cast<std::uintptr_t>(view.data())};
  }
  trial = choice.start(bytes_each, static_cast<bool>(location));
  return trial.way() == CopyChoice::Way::lent ? location : Location();
}

Loan Loans::follow(Location location, int neighbour, DType dtype) const {
  const int place = members_.neighbour_places[neighbour];
  if (location.window == kPrivateMemory) {
    return {.dtype = dtype, .address = location.offset, .place = place};
  }
  return {.dtype = dtype, .mapped = windows_.follow(location, place)};
}

void Loans::copy(const Loan& loan, std::size_t offset, View target,
                 kernels::host::Stores stores) const {
  const std::size_t element = size_of(loan.dtype);
  if (loan.mapped != nullptr) {
    kernels::host::cast({loan.mapped + (offset * element), target.count(), loan.dtype}, target,
                        stores);
    return;
  }
  single_copy_.read(loan.place, loan.address + (offset * element), target.data(), target.bytes());
}

}  // namespace meshard::detail
