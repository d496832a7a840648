#include "comm/transports/shm/shared_allocator.hpp"

#include <algorithm>
#include <utility>

#include "core/arithmetic.hpp"
#include "core/bytes.hpp"
#include "core/fail.hpp"

namespace meshard::detail {
namespace {

/// Collective. Sends a number, if there is one, to the members on this node alone.
Bootstrap::Texts tell_node(const Members& members, Bootstrap& setup, std::string_view what,
                           std::optional<std::uint64_t> number) {
  Bootstrap::Texts texts;
  for (const int member : members.local_members()) {
    if (number) texts[member] = ByteWriter().put(*number).bytes;
  }
  return setup.all_to_all(what, texts);
}

}  // namespace

/// One rank's steps in a collective allocation. Unless `commit` was called, the destructor undoes
/// them. During unwinding it only refunds the charge.
class SharedAllocator::Attempt {
 public:
  Attempt(SharedHeap& heap, const Members& members) : heap_(heap), members_(members) {}
  Attempt(const Attempt&) = delete;
  Attempt& operator=(const Attempt&) = delete;
  ~Attempt() {
    if (is_committed_) return;
    heap_.refund(charged_);
    // If this rank timed out in the last vote, a peer may still have passed that vote and be using
    // the memory. So the memory must not be reused.
    if (std::uncaught_exceptions() > exceptions_at_birth_) return;
    if (taken_) heap_.give_back_unused(*taken_);
    for (const auto& [local_rank, arena] : mapped_) heap_.arenas().unmap(local_rank, arena);
  }

  /// Runs a local step, unless this rank needs no shared memory or an earlier step has failed.
  template <class Step>
  void run(const Step& step) {
    try {
      if (needs_memory() && !has_failed()) step();
    } catch (const std::exception& error) {
      problem_ = fmt::format("rank {}: {}", members_.ranks[members_.self], error.what());
    }
  }

  void charge(std::uint64_t bytes) {
    heap_.charge(bytes);
    charged_ = bytes;
  }

  SharedHeap::Extent take(std::uint64_t bytes, bool may_use_cache) {
    const SharedHeap::Extent extent = taken_.emplace(heap_.take(bytes, may_use_cache));
    map(heap_.arenas().own_local_rank(), extent.offset);
    return extent;
  }

  void map(int local_rank, std::uint64_t offset) {
    const int arena = ArenaMap::arena_of(offset);
    if (heap_.arenas().map(local_rank, arena)) mapped_.emplace_back(local_rank, arena);
  }

  /// Collective. Returns the problem of the lowest member that has one, or an empty string.
  std::string vote(Bootstrap& setup, std::string_view what) const {
    return setup.first_text(what, problem_);
  }

  /// Records that the node's members have mapped the arena of this rank's extent.
  void add_readers() {
    if (!taken_) return;
    for (const int local_rank : members_.local_ranks)
      heap_.arenas().add_reader(ArenaMap::arena_of(taken_->offset), local_rank);
  }

  void commit() { is_committed_ = true; }

  [[nodiscard]] bool needs_memory() const { return members_.local_members().size() > 1; }
  [[nodiscard]] bool has_failed() const { return !problem_.empty(); }

 private:
  SharedHeap& heap_;
  const Members& members_;
  std::uint64_t charged_ = 0;
  std::optional<SharedHeap::Extent> taken_;
  std::vector<std::pair<int, int>> mapped_;
  std::string problem_;
  bool is_committed_ = false;
  int exceptions_at_birth_ = std::uncaught_exceptions();
};

SharedMemory SharedAllocator::allocate_each(const Members& members, Bootstrap& setup,
                                            std::string_view what, std::size_t bytes,
                                            std::size_t used_bytes) {
  ArenaMap& arenas = heap_->arenas();
  Attempt attempt(*heap_, members);
  SharedHeap::Extent extent{.bytes = round_up(std::max<std::size_t>(bytes, 1), page_bytes())};
  bool is_readable = !attempt.needs_memory();
  attempt.run([&] {
    attempt.charge(extent.bytes);
    extent = attempt.take(extent.bytes, /*may_use_cache=*/true);
    populate(arenas.address(arenas.own_local_rank(), extent.offset), used_bytes);
    is_readable = arenas.all_can_read(ArenaMap::arena_of(extent.offset), members.local_ranks);
  });
  // Usually every buffer lies in an arena that the node's other members have mapped before.
  if (!setup.all(what, is_readable)) {
    const Bootstrap::Texts offsets = tell_node(members, setup, what, extent.offset);
    attempt.run([&] {
      for (std::size_t index = 0; index < members.local_members().size(); ++index) {
        attempt.map(members.local_ranks[index],
                    ByteReader(offsets.at(members.local_members()[index])).number());
      }
    });
    if (const std::string problem = attempt.vote(setup, what); !problem.empty()) {
      warn_of_fallback(members, problem);
      return nullptr;
    }
    attempt.add_readers();
  }
  if (!attempt.needs_memory()) return nullptr;
  attempt.commit();
  return {arenas.address(arenas.own_local_rank(), extent.offset),
          [heap = heap_, extent](std::byte* /*same*/) {
            heap->give_back(extent);
            heap->refund(extent.bytes);
          }};
}

SharedMemory SharedAllocator::allocate_per_node(const Members& members, Bootstrap& setup,
                                                std::string_view what, std::size_t bytes,
                                                const std::function<void(std::byte*)>& prepare) {
  if (std::ssize(members.nodes) == members.size()) return nullptr;
  ArenaMap& arenas = heap_->arenas();
  Attempt attempt(*heap_, members);
  const int owner = members.local_ranks[0];
  const std::size_t holders = members.local_members().size();
  const std::size_t part_bytes = round_up(ceil_div(bytes, holders), page_bytes());
  SharedHeap::Extent extent{.bytes = page_bytes() + (holders * part_bytes)};
  attempt.run([&] {
    attempt.charge(part_bytes);
    if (members.local_index != 0) return;
    extent = attempt.take(extent.bytes, /*may_use_cache=*/false);
    populate(arenas.address(owner, extent.offset), page_bytes());
    heap_->start_sharing(extent, static_cast<int>(holders));
  });
  constexpr std::uint64_t kFailed = UINT64_MAX;
  const std::uint64_t own = attempt.has_failed() ? kFailed : extent.offset;
  // On one node, a vote carries the number in half the steps.
  extent.offset =
      members.nodes.size() == 1
          ? setup.broadcast_number(what, own, 0)
          : ByteReader(tell_node(members, setup, what,
                                 members.local_index == 0 ? std::optional(own) : std::nullopt)
                           .at(members.local_members()[0]))
                .number();
  std::byte* block = nullptr;
  attempt.run([&] {
    if (extent.offset == kFailed) return;
    attempt.map(owner, extent.offset);
    block = arenas.address(owner, extent.offset) + page_bytes();
    prepare(block);
  });
  if (const std::string problem = attempt.vote(setup, what); !problem.empty()) {
    warn_of_fallback(members, problem);
    return nullptr;
  }
  if (!attempt.needs_memory()) return nullptr;
  attempt.add_readers();
  attempt.commit();
  return {block, [heap = heap_, owner, extent, part_bytes](std::byte* /*same*/) {
            heap->stop_sharing(owner, extent);
            heap->refund(part_bytes);
          }};
}

void SharedAllocator::warn_of_fallback(const Members& members, const std::string& problem) {
  if (std::exchange(has_warned_, true) || members.self != 0) return;
  log_.write(LogLevel::warn, "{} gets no shared memory, and takes a slower path; {}",
             members.describe(), problem);
}

}  // namespace meshard::detail
