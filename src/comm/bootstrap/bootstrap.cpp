#include "comm/bootstrap/bootstrap.hpp"

#include <algorithm>
#include <climits>
#include <deque>
#include <utility>

#include "comm/bootstrap/group_channel.hpp"
#include "comm/bootstrap/mpi_calls.hpp"
#include "core/bytes.hpp"

namespace meshard::detail {
namespace {

/// The MPI messages of one set-up call. If the call throws, the endpoint takes over the unfinished
/// requests, and keeps their buffers until MPI is done with them.
class SetupMessages {
 public:
  explicit SetupMessages(const GroupChannel& channel) : channel_(channel) {}
  SetupMessages(const SetupMessages&) = delete;
  SetupMessages& operator=(const SetupMessages&) = delete;
  ~SetupMessages() {
    for (Message& each : *messages_)
      channel_.endpoint().abandon(each.request, each.is_received, messages_);
  }

  void send(Traffic kind, std::string bytes, int member) {
    if (bytes.size() > INT_MAX)
      fail(ErrorCode::out_of_memory, "a message of {} bytes is too long for set-up", bytes.size());
    Message& message = messages_->emplace_back(Message{std::move(bytes)});
    channel_.send(kind, message.bytes.data(), message.bytes.size(), member, message.request);
  }

  /// The returned string is filled once `are_complete` has returned true.
  std::string& receive(Traffic kind, std::size_t bytes, int member) {
    Message& message = messages_->emplace_back(Message{std::string(bytes, '\0'), true});
    channel_.receive(kind, message.bytes.data(), bytes, member, message.request);
    return message.bytes;
  }

  /// The same for a message of any size. Returns null until it has begun to arrive.
  std::string* receive_arrived(Traffic kind, int member) {
    const std::optional arrival = channel_.probe(kind, member);
    return arrival ? &receive(kind, arrival->bytes, member) : nullptr;
  }

  /// Whether the first `count` messages, or all, are complete.
  bool are_complete(std::size_t count = SIZE_MAX) {
    for (; complete_ < std::min(count, messages_->size()); ++complete_) {
      Message& message = (*messages_)[complete_];
      if (!test(message.request)) return false;
      if (!message.is_received) message.bytes = std::string();
    }
    return true;
  }

 private:
  struct Message {
    std::string bytes;
    bool is_received = false;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  const GroupChannel& channel_;
  std::shared_ptr<std::deque<Message>> messages_ = std::make_shared<std::deque<Message>>();
  std::size_t complete_ = 0;
};

/// The result for a range of adjacent members: the call that they are in, and their merged values.
struct PartialResult {
  struct Side {
    std::int64_t rank = kNobody;
    std::string call;
    std::string kind;
  };

  static PartialResult decode(std::string_view bytes) {
    ByteReader in(bytes);
    PartialResult result;
    for (Side* side : {&result.first, &result.other}) {
      side->rank = in.number();
      side->call = in.text();
      side->kind = in.text();
    }
    result.value = in.text();
    return result;
  }

  [[nodiscard]] std::string encode() const {
    ByteWriter out;
    for (const Side* side : {&first, &other})
      out.number(side->rank).text(side->call).text(side->kind);
    return std::move(out.text(value).bytes);
  }

  void append(const PartialResult& right, const Bootstrap::Merge& merge) {
    if (other.rank == kNobody) {
      other = first.call == right.first.call && first.kind == right.first.kind ? right.other
                                                                               : right.first;
    }
    if (other.rank == kNobody) merge(value, right.value);
  }

  Side first;
  Side other;  ///< The lowest member that is in another call than the first, if there is one.
  std::string value;
};

/// One member's part in a reduction along the tree of members.
class TreeReduction {
 public:
  TreeReduction(const GroupChannel& channel, Traffic traffic, std::span<const TreeStep> steps,
                const Bootstrap::Merge& merge, PartialResult own)
      : result(std::move(own)),
        traffic_(traffic),
        steps_(steps),
        merge_(merge),
        messages_(channel) {}

  /// Never waits. Returns whether `result` covers all members.
  bool advance() {
    for (; !steps_.empty(); steps_ = steps_.subspan(1)) {
      const TreeStep& step = steps_.front();
      if (step.sends && !std::exchange(has_sent_, true))
        messages_.send(traffic_, result.encode(), step.peer);
      if (step.arrival != TreeStep::Arrival::none && arrived_ == nullptr) {
        arrived_ = messages_.receive_arrived(traffic_, step.peer);
        if (arrived_ == nullptr) return false;
      }
      if (!messages_.are_complete()) return false;
      if (arrived_ != nullptr)
        combine_with(PartialResult::decode(std::exchange(*arrived_, {})), step.arrival);
      arrived_ = nullptr;
      has_sent_ = false;
    }
    return true;
  }

  PartialResult result;

 private:
  void combine_with(PartialResult received, TreeStep::Arrival from) {
    if (from != TreeStep::Arrival::right) std::swap(result, received);
    if (from != TreeStep::Arrival::whole) result.append(received, merge_);
  }

  Traffic traffic_;
  std::span<const TreeStep> steps_;
  const Bootstrap::Merge& merge_;
  SetupMessages messages_;
  std::string* arrived_ = nullptr;
  bool has_sent_ = false;
};

}  // namespace

Bootstrap::Bootstrap(const GroupChannel& channel, const WaitPolicy& waits, std::string purpose)
    : channel_(channel),
      waits_(waits),
      purpose_(std::move(purpose)),
      self_(static_cast<int>(std::ranges::find(channel.ranks(), channel.endpoint().rank()) -
                             channel.ranks().begin())),
      steps_(tree_walk(self_, static_cast<int>(channel.ranks().size()))) {}

// Any error in `body` leaves the members out of step, so later calls throw it again.
template <class Body>
void Bootstrap::run_exclusively(std::string_view what, const Body& body) {
  user_.run(
      [&] {
        if (failure_) throw Error(*failure_);
        try {
          body();
        } catch (const Error& error) {
          failure_ = error;
          has_failed_ = true;
          throw;
        }
      },
      [&] {
        fail(ErrorCode::misuse, "{} on {}: two threads used the group at once", what,
             waits_.label());
      });
}

std::string Bootstrap::all_reduce(std::string_view what, std::string_view kind, std::string value,
                                  const Merge& merge) {
  TreeReduction reduction(
      channel_, purpose_.empty() ? Traffic::bootstrap : Traffic::making_group, steps_, merge,
      {.first = {channel_.ranks()[self_], std::string(what) + purpose_, std::string(kind)},
       .other = {},
       .value = std::move(value)});
  run_exclusively(what, [&] {
    waits_.wait_until(what, [&] { return reduction.advance(); }, kNobody);
    const auto& [first, other, merged] = reduction.result;
    if (other.rank == kNobody) return;
    throw waits_.report(
        {ErrorCode::mismatch,
         fmt::format(
             "{} on {}: the ranks are in different calls: rank {} in '{}', but rank {} in {}'{}'",
             what, waits_.label(), first.rank, first.call, other.rank,
             first.call == other.call ? "another step of " : "", other.call)});
  });
  return std::move(reduction.result.value);
}

// Bruck's algorithm: a text that must go d members forward makes one hop for each bit of d.
Bootstrap::Texts Bootstrap::all_to_all(std::string_view what, const Texts& outgoing) {
  struct Routed {
    std::int64_t sender;
    std::int64_t distance;
    std::string text;
  };
  barrier(what);
  const auto size = static_cast<int>(channel_.ranks().size());
  std::vector<Routed> held;
  for (const auto& [member, text] : outgoing)
    held.push_back({self_, (member + size - self_) % size, text});
  for (int bit = 1; bit < size; bit *= 2) {
    ByteWriter out;
    std::erase_if(held, [&](const Routed& each) {
      if ((each.distance & bit) != 0) out.number(each.sender).number(each.distance).text(each.text);
      return (each.distance & bit) != 0;
    });
    run_exclusively(what, [&] {
      SetupMessages messages(channel_);
      messages.send(Traffic::bootstrap, std::move(out.bytes), (self_ + bit) % size);
      const int from = (self_ + size - bit) % size;
      const std::string* arrived = nullptr;
      const auto is_complete = [&] {
        if (arrived == nullptr) arrived = messages.receive_arrived(Traffic::bootstrap, from);
        return arrived != nullptr && messages.are_complete();
      };
      waits_.wait_until(what, is_complete, kNobody);
      for (ByteReader in(*arrived); !in.at_end();)
        held.push_back({in.number(), in.number(), in.text()});
    });
  }
  Texts incoming;
  for (Routed& each : held) incoming[static_cast<int>(each.sender)] = std::move(each.text);
  return incoming;
}

void Bootstrap::exchange(std::string_view what, std::span<Half> halves) {
  run_exclusively(what, [&] {
    SetupMessages messages(channel_);
    std::vector<const std::string*> replies;
    for (const Half& half : halves) {
      replies.push_back(&messages.receive(half.sends ? Traffic::to_sender : Traffic::to_receiver,
                                          half.bytes.size(), half.member));
      messages.send(half.sends ? Traffic::to_receiver : Traffic::to_sender, half.bytes,
                    half.member);
    }
    for (std::size_t index = 0; index < halves.size(); ++index) {
      waits_.wait_until(
          what, [&] { return messages.are_complete(2 * (index + 1)); },
          channel_.ranks()[halves[index].member]);
      halves[index].bytes = *replies[index];
    }
  });
}

}  // namespace meshard::detail
