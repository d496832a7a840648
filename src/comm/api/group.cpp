// A group's properties, its buffers, and the groups that are made from it.

#include "meshard/group.hpp"

#include <algorithm>

#include "comm/api/context_state.hpp"
#include "comm/bootstrap/communicators.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "comm/diagnostics/lateness.hpp"
#include "core/rank_set.hpp"
#include "core/settings.hpp"
#include "core/views.hpp"

namespace meshard {

using detail::Access;
using detail::GroupState;

namespace {

void check_options(const GroupOptions& options) {
  if (options.timeout) detail::check_timeout(*options.timeout, "the group's timeout");
}

/// A long parent name is left out, so that the names of nested groups do not grow without limit.
std::string derived_name(const Group& parent, std::string_view suffix) {
  constexpr std::size_t kLongestParentName = 64;
  const std::string& name = parent.name();
  return fmt::format("{}/{}", name.size() <= kLongestParentName ? name : "...", suffix);
}

void free_unused_communicators(GroupState& among) {
  if (detail::GpuContext* gpu = among.environment().gpu())
    gpu->free_unused_communicators(among.bootstrap());
}

}  // namespace

const std::string& Group::name() const { return Access::state(*this).members().name; }
int Group::rank() const { return Access::state(*this).members().self; }
int Group::size() const { return Access::state(*this).members().size(); }
const std::vector<int>& Group::ranks() const { return Access::state(*this).members().ranks; }
std::chrono::duration<double> Group::timeout() const { return Access::state(*this).timeout(); }

void Group::set_timeout(std::chrono::duration<double> timeout) const {
  detail::check_timeout(timeout, "the group's timeout");
  GroupState::of(*this).scope()->timeout = timeout;
}

Counters Group::counters() const {
  const std::shared_ptr<detail::Scope> scope = GroupState::of(*this).scope();
  scope->counters.mark_read();
  return scope->counters.counters();
}

Lateness Group::lateness() const {
  GroupState& state = GroupState::of(*this);
  state.scope()->counters.mark_read();
  return detail::find_lateness(state.scope()->counters, state.bootstrap(), rank(), size());
}

Group Context::make_group(const std::vector<int>& ranks, const GroupOptions& options) const {
  check_options(options);
  std::vector<int> sorted = ranks;
  std::ranges::sort(sorted);
  if (!sorted.empty() && (sorted.front() < 0 || sorted.back() >= size())) {
    detail::refuse("the group lists rank {}, but ranks run from 0 to {}",
                   sorted.front() < 0 ? sorted.front() : sorted.back(), size() - 1);
  }
  if (const auto twice = std::ranges::adjacent_find(sorted); twice != sorted.end())
    detail::refuse("the group lists rank {} twice", *twice);
  if (!std::ranges::binary_search(sorted, rank())) {
    detail::refuse(
        "rank {} makes a group that does not list it; only the group's own ranks make it", rank());
  }
  const detail::SetupLock setting_up = state_->rank().lock_setup();
  const std::shared_ptr<GroupState> made = state_->groups().make_group(
      options.name.empty() ? detail::describe_ranks(ranks) : options.name, ranks,
      options.timeout.value_or(state_->rank().settings().timeout));
  free_unused_communicators(*made);
  return made->handle();
}

Group Group::split(int color, int key, const GroupOptions& options) const {
  constexpr std::string_view kSplitting = "splitting a group";
  GroupState& state = GroupState::of(*this);
  const detail::SetupLock setting_up = state.environment().lock_setup();
  state.bootstrap().all_or_none(kSplitting, [&] {
    check_options(options);
    // MPI_UNDEFINED is negative, and would otherwise put the ranks that want no group into one.
    if (color < 0 && color != kNobody) {
      detail::refuse(
          "{}: splitting {}: the color is {}, but must be 0 or more, or kNobody for no group",
          state.members().self_label, state.members().describe(), color);
    }
  });
  const std::vector<std::uint64_t> choices = state.bootstrap().all_gather(
      kSplitting,
      (std::uint64_t{static_cast<std::uint32_t>(color)} << 32) | static_cast<std::uint32_t>(key));
  std::vector<std::pair<int, int>> keys_and_members;
  for (int member = 0; member < size(); ++member) {
    if (static_cast<int>(choices[member] >> 32) == color)
      keys_and_members.emplace_back(static_cast<int>(choices[member]), member);
  }
  std::ranges::sort(keys_and_members);
  std::vector<int> chosen;
  chosen.reserve(keys_and_members.size());
  for (const auto& [each_key, member] : keys_and_members) chosen.push_back(ranks()[member]);
  const std::string name =
      options.name.empty() ? derived_name(*this, std::to_string(color)) : options.name;
  Group part;
  state.bootstrap().all_parts_or_none(kSplitting, [&] {
    if (color == kNobody) return;
    part = state.registry().make_group(name, chosen, options.timeout.value_or(timeout()))->handle();
  });
  free_unused_communicators(state);
  return part;
}

Group Group::duplicate(const GroupOptions& options) const {
  GroupState& state = GroupState::of(*this);
  const detail::SetupLock setting_up = state.environment().lock_setup();
  state.bootstrap().all_or_none("duplicating a group", [&] { check_options(options); });
  const std::string suffix = fmt::format("duplicate {}", state.count_duplicate());
  return state.registry()
      .make_group(options.name.empty() ? derived_name(*this, suffix) : options.name, ranks(),
                  options.timeout.value_or(timeout()))
      ->handle();
}

MPI_Comm Group::make_mpi_comm() const {
  GroupState& state = GroupState::of(*this);
  const detail::SetupLock setting_up = state.environment().lock_setup();
  state.bootstrap().guard("making an MPI communicator");
  MPI_Comm comm = detail::make_communicator(
      state.registry().factory().endpoint().comm(detail::Endpoint::Plane::data), ranks());
  // The new communicator would inherit meshard's MPI_ERRORS_RETURN, under which an error goes
  // unnoticed unless the application checks each call.
  detail::check_mpi(MPI_Comm_set_errhandler(comm, MPI_ERRORS_ARE_FATAL), "MPI_Comm_set_errhandler");
  return comm;
}

void Group::connect(DType dtype, SumOrder order) const {
  constexpr std::string_view kConnecting = "connecting a group";
  detail::Communicator& state = Access::state(*this);
  const detail::SetupLock setting_up = state.environment().lock_setup();
  state.bootstrap().all_or_none(kConnecting, [&] {
    detail::check_dtype(dtype);
    if (order > SumOrder::native) detail::refuse("the order of the sum is unknown");
  });
  state.bootstrap().agree(kConnecting,
                          fmt::format("{}\nthe order {}", name_of(dtype), name_of(order)));
  state.prepare(state.environment().settings().device, order, dtype);
}

Buffer Group::allocate(std::size_t count, DType dtype, const AllocateOptions& options) const {
  detail::Communicator& state = Access::state(*this);
  const detail::SetupLock setting_up = state.environment().lock_setup();
  state.bootstrap().all_or_none("allocate", [&] {
    detail::check_dtype(dtype);
    if (count > detail::kMaxCount) {
      detail::refuse("rank {}: cannot allocate {} elements on {}; was the count negative?",
                     ranks()[rank()], count, state.members().describe());
    }
  });
  const Device device = options.device.value_or(state.environment().settings().device);
  state.bootstrap().agree(
      "allocate",
      fmt::format("{} memory\n{}", name_of(device),
                  options.symmetric ? fmt::format("symmetric, {} {}", count, name_of(dtype))
                                    : "not symmetric"));
  return Access::make<Buffer>(state.allocate(device, {count, dtype, options.symmetric}));
}

}  // namespace meshard
