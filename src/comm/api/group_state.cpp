#include "comm/api/group_state.hpp"

#include <utility>

#include "comm/api/captured_calls.hpp"
#include "comm/api/group_registry.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"

namespace meshard::detail {

GroupState::GroupState(std::shared_ptr<RankState> rank, GroupRegistry& registry,
                       std::shared_ptr<GroupConnection> connection)
    : rank_(std::move(rank)),
      registry_(registry),
      members_(connection->members),
      connection_(std::move(connection)),
      serial_(connection_->channel->serial()),
      scope_(connection_->scope),
      starts_(starts_needed(members_->ranks.size())),
      enqueued_starts_(starts_.size()),
      race_error_(ErrorCode::misuse,
                  fmt::format("{}: two threads made calls on {} at once, so they may have met the "
                              "wrong calls of other ranks; "
                              "give each thread its own Group::duplicate, or take turns (equal "
                              "meshes share their groups)",
                              members_->self_label, members_->describe())) {}

GroupState::~GroupState() { registry_.forget(*this); }

void GroupState::reconnect(std::shared_ptr<GroupConnection> connection) {
  single_user_.run(
      [&] {
        connection_ = std::move(connection);
        serial_ = connection_->channel->serial();
        refusal_is_announced_ = false;
        const std::lock_guard lock(scope_lock_);
        scope_ = connection_->scope;
      },
      [this] { refuse_two_threads(); });
}

std::shared_ptr<Scope> GroupState::scope() const {
  const std::lock_guard lock(scope_lock_);
  return scope_;
}

const Error* GroupState::failure() const {
  if (single_user_.has_raced()) return &race_error_;
  if (const Error* cause = connection_ ? connection_->failure() : nullptr) return cause;
  // A failed GPU may have left wrong data in host memory, so host calls fail too.
  return rank_->gpu() != nullptr ? rank_->gpu()->failure() : nullptr;
}

void GroupState::check_usable() const {
  if (rank_->has_ended()) rank_->check_running();
  if (const Error* cause = failure()) {
    rank_->engine().mark_failure_thrown();
    rank_->engine().park();
    throw Error(*cause);
  }
}

Bootstrap& GroupState::bootstrap() {
  check_usable();
  withdraw_refusal();
  return connection_->bootstrap;
}

Backend& GroupState::backend(Device device) {
  check_usable();
  static_cast<void>(rank_->device(device));
  return *connection_->on(device).backend;
}

std::shared_ptr<Allocation> GroupState::allocate(Device device, const AllocationRequest& request) {
  return backend(device).allocate(request);
}

std::shared_ptr<Allocation> GroupState::allocate_node_copy(Device device, std::size_t count,
                                                           DType dtype) {
  return backend(device).allocate_node_copy(count, dtype);
}

void GroupState::prepare(Device device, SumOrder order, DType dtype) {
  backend(device).prepare(order, dtype);
}

void GroupState::submit(const Call& call, const CallSite& site, DeviceStream* stream,
                        const UnevenCounts& counts) {
  TrackedCall tracked{call, site};
  submit_in_place(tracked, stream, counts);
}

void GroupState::submit_in_place(TrackedCall& call, DeviceStream* stream,
                                 const UnevenCounts& counts) {
  single_user_.run([&] { check_and_launch(call, stream, counts); },
                   [this] { refuse_two_threads(); });
}

void GroupState::check_and_launch(TrackedCall& call, DeviceStream* stream,
                                  const UnevenCounts& counts) {
  const bool blocking = stream == nullptr;
  call.hints.is_blocking = blocking || stream == &rank_->host_device().caller_stream();
  if (!call.hints.is_blocking) call.site.stream = stream->name();
  Capture* capture = nullptr;
  try {
    stream = &check_call(call, stream, counts);
    if (stream->device() != Device::host) capture = stream->capture(name_of(call.collective));
  } catch (const Error& error) {
    refuse_call(call, error);
  }
  GroupConnection& group = *connection_;
  const Device device = call.input.device();
  withdraw_refusal();
  sign_and_number(call, hash_of_file(call.site.caller));
  if (device != Device::host || !call.hints.is_blocking) {
    enter(call, *stream);
  } else if (host_backend().run_straight(call, [&]() -> Record& { return enter(call, *stream); })) {
    return;
  }
  if (!call.hints.is_blocking || device != Device::host) {
    call.kept_group = connection_;
    if (call.custom != nullptr) call.kept_work = call.custom->shared_from_this();
    if (call.neighbors != nullptr) call.kept_work = call.neighbors->shared_from_this();
  }
  if (device == Device::host) {
    // On the host, a blocking call is done when `launch` returns.
    group.on(device).backend->launch({&call, 1}, *stream);
    return;
  }
  if (capture != nullptr) {
    call.graph = TrackedCall::kCapturing;
    CapturedCalls::of(*capture).add(*this, call);
  }
  try {
    rank_->gpu_requests()->launch(connection_, call, *stream);
  } catch (...) {
    rank_->engine().mark_failure_thrown();
    throw;
  }
  if (blocking) stream->synchronize();
}

void GroupState::check_can_replay(const TrackedCall& call) const {
  check_usable();
  if (call.kept_group != connection_) {
    fail(ErrorCode::misuse, "{} was made again since the graph was captured; capture it again",
         members_->describe());
  }
}

Backend& GroupState::replay(TrackedCall& call, std::uint64_t more_calls, std::uint64_t more_bytes) {
  single_user_.run(
      [&] {
        withdraw_refusal();
        number(call);
        connection_->scope->counters.count_calls(1 + more_calls, call.bytes() + more_bytes);
        call.record = &rank_->watchdog().recorder().add(*connection_->scope, call);
      },
      [this] { refuse_two_threads(); });
  return *connection_->on(Device::cuda).backend;
}

void GroupState::sign_and_number(TrackedCall& call, std::uint16_t file) {
  call.sign(members_->self, members_->size(), call.site);
  call.signature.file = file;
  number(call);
}

void GroupState::number(TrackedCall& call) {
  if (call.collective >= Collective::all_to_all_v)
    connection_->balance += call.balance(members_->self, members_->size());
  if (!is_pairwise(call.collective))
    call.number = ++connection_->on(call.input.device()).collectives;
}

Record& GroupState::enter(TrackedCall& call, const DeviceStream& stream) {
  Scope& scope = *connection_->scope;
  call.record = &rank_->watchdog().recorder().add(scope, call);
  scope.counters.count_calls(1, call.record->operation.bytes);
  if (rank_->log().shows(LogLevel::debug)) log(call, stream);
  return *call.record;
}

DeviceStream& GroupState::check_call(TrackedCall& call, DeviceStream* stream,
                                     const UnevenCounts& counts) {
  check_usable();
  std::vector<std::size_t>* starts = &starts_;
  // An enqueued host call reads its slices' offsets later, and so needs its own copy. A GPU call is
  // done with them once it is launched.
  if (!call.hints.is_blocking && stream->device() == Device::host &&
      (counts.of_input.size() + counts.of_output.size() > 0 || has_pair_counts(call.collective))) {
    std::shared_ptr own = enqueued_starts_.take();
    starts = own.get();
    call.kept_starts = std::move(own);
  }
  check_arguments(call, counts, *starts, members_->self, members_->size());
  if (stream == nullptr && call.input.device() == Device::host && rank_->gpu() == nullptr)
    return rank_->host_device().caller_stream();
  if (stream == nullptr) stream = &rank_->device(call.input.device()).caller_stream();
  check_places(call, *stream);
  return *stream;
}

void GroupState::check_places(const Call& call, const DeviceStream& stream) const {
  const Device device = call.input.device();
  if (stream.device() != device) {
    refuse("the buffers are {} memory, but the stream is a {} stream", name_of(device),
           name_of(stream.device()));
  }
  if (!rank_->device(device).owns(stream)) refuse("the stream comes from another context");
  rank_->check_place(call.input, "input");
  rank_->check_place(call.output, "output");
}

void GroupState::refuse_call(TrackedCall& call, const Error& error) {
  rank_->engine().park();
  check_usable();
  const Error refusal = error.code() == ErrorCode::invalid_argument
                            ? prefixed(members_->describe(call, call.site), error)
                            : error;
  call.signature.collective = call.collective;
  rank_->watchdog().recorder().add(*connection_->scope, call, Stage::refused);
  std::vector<int> peers;
  for (const int peer : {call.to, call.from}) {
    if (peer >= 0 && peer < members_->size()) peers.push_back(members_->ranks[peer]);
  }
  announce_refusal(
      refusal,
      is_pairwise(call.collective) ? Refusals::Reach::messages : Refusals::Reach::collectives,
      peers);
  throw Error(refusal);
}

void GroupState::refuse_two_threads() {
  rank_->engine().mark_failure_thrown();
  if (!race_is_announced_.exchange(true) && !rank_->has_ended()) {
    rank_->ledger().record_failure(race_error_);
    rank_->watchdog().announce_refusal(*scope(), Refusals::Reach::collectives, race_error_.what());
  }
  throw Error(race_error_);
}

void GroupState::announce_refusal(const Error& error, Refusals::Reach reach,
                                  const std::vector<int>& peers) {
  if (rank_->has_ended()) return;
  refusal_is_announced_ = true;
  rank_->watchdog().announce_refusal(*scope(), reach, error.what(), peers);
}

void GroupState::announce_refusal_to(const Error& error, std::span<const Neighbor> neighbors) {
  std::vector<int> peers;
  for (const Neighbor& each : neighbors) peers.push_back(members_->ranks[each.member]);
  announce_refusal(error, Refusals::Reach::messages, peers);
}

[[gnu::noinline]] void GroupState::withdraw_refusal() {
  if (std::exchange(refusal_is_announced_, false) && !rank_->has_ended())
    rank_->watchdog().withdraw_refusal(*scope());
}

std::uint16_t GroupState::hash_of_file(const Caller& caller) {
  if (caller.file_name() != last_file_.first) {
    last_file_ = {caller.file_name(),
                  static_cast<std::uint16_t>(fingerprint(file_of(caller)) >> 24)};
  }
  return last_file_.second;
}

void GroupState::log(const TrackedCall& call, const DeviceStream& stream) const {
  rank_->log().write(
      LogLevel::debug, "{} on {}, algorithm {}, stream \"{}\": {}{}{}",
      call.number != 0 ? fmt::format("call {}", call.number) : "a message", members_->describe(),
      name_of(connection_->on(call.input.device()).backend->algorithm_for(call)), stream.name(),
      describe(call.signature), call.site.subject.empty() ? "" : " for ", call.site.subject);
}

}  // namespace meshard::detail
