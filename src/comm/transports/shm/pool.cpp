#include "comm/transports/shm/pool.hpp"

#include <algorithm>
#include <cstring>
#include <functional>
#include <utility>

#include "core/arithmetic.hpp"

namespace meshard::detail {
namespace {

constexpr std::string_view kAllocating = "allocate";

// Each window costs a communicator id, of which MPI has few, so small buffers share one.
constexpr std::size_t kSmallestWindow = std::size_t{1} << 20;

class Lease final : public Allocation {
 public:
  Lease(View view, const Windows& windows, std::shared_ptr<void> owner,
        std::function<void()> release)
      : view_(view), windows_(windows), owner_(std::move(owner)), release_(std::move(release)) {}
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() override { release_(); }

  [[nodiscard]] View view() const override {
    if (windows_.closed()) {
      fail(ErrorCode::misuse, "a buffer was used after its context ended, or after MPI_Finalize");
    }
    return view_;
  }

 private:
  View view_;
  const Windows& windows_;
  std::shared_ptr<void> owner_;
  std::function<void()> release_;
};

}  // namespace

std::shared_ptr<Allocation> Pool::allocate(std::size_t count, DType dtype) {
  const std::size_t bytes = round_up(std::max<std::size_t>(count * size_of(dtype), 1), kPage);
  const bool alone = group_.members.neighbours().size() == 1;
  std::byte* begin = free_.take(bytes);
  if (begin != nullptr) std::memset(begin, 0, bytes);

  if (!group_.setup.all(kAllocating, begin != nullptr || alone)) {
    const std::size_t wanted = begin == nullptr ? std::max(bytes, kSmallestWindow) : 0;
    // Buffers that keep growing would otherwise leave all their old memory behind.
    if (begin == nullptr) {
      for (const auto& [start, length] : free_.take_all_if(wanted)) windows_.discard(start, length);
    }
    const Window* window = windows_.make(group_, wanted);
    if (window != nullptr && begin == nullptr) {
      begin = window->own;
      // Parts have a spare page, so the stretches of two windows never touch and never merge.
      if (wanted > bytes) free_.give(begin + bytes, wanted - bytes);
    }
  }
  if (begin == nullptr) return or_private(nullptr, count, dtype);
  return or_private(std::make_shared<Lease>(View(begin, count, dtype), windows_, owner_.lock(),
                                            [this, begin, bytes] { free_.give(begin, bytes); }),
                    count, dtype);
}

std::shared_ptr<Allocation> Pool::allocate_node_copy(std::size_t count, DType dtype) {
  const std::size_t bytes = count * size_of(dtype);
  const bool alone = group_.members.neighbours().size() == 1;
  // An old copy serves again only when every rank has let go of it.
  auto copy = std::find_if(node_copies_.begin(), node_copies_.end(), [&](const NodeCopy& old) {
    return old.bytes >= bytes &&
           group_.setup.all(kAllocating, alone || (old.begin != nullptr && old.lease.expired()));
  });
  if (copy == node_copies_.end()) {
    const Window* window = windows_.make_node_copy(group_, bytes);
    node_copies_.push_back(
        {.begin = window != nullptr ? window->node_copy : nullptr, .bytes = bytes, .lease = {}});
    copy = node_copies_.end() - 1;
  }
  if (copy->begin == nullptr) return or_private(nullptr, count, dtype);
  auto lease =
      std::make_shared<Lease>(View(copy->begin, count, dtype), windows_, owner_.lock(), [] {});
  copy->lease = lease;
  return or_private(lease, count, dtype);
}

// Collective, because one rank may be out of memory alone, and the others must not wait for it.
std::shared_ptr<Allocation> Pool::or_private(std::shared_ptr<Allocation> shared, std::size_t count,
                                             DType dtype) {
  group_.setup.all_or_none(kAllocating, [&] {
    if (shared) return;
    const std::shared_ptr<Allocation> pages = device_.allocate(count, dtype);
    shared = std::make_shared<Lease>(pages->view(), windows_, owner_.lock(), [pages] {});
  });
  return shared;
}

}  // namespace meshard::detail
