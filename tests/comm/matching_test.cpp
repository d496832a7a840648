// Messages with tags, from any source, and of lengths that the receiver does not know.

#include <map>
#include <random>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

using Matching = Placed;

struct Sent {
  int from;
  int to;
  int tag;
  std::vector<int> values;
};

std::vector<Sent> draw_messages(std::mt19937_64& random, int size) {
  std::vector<Sent> all;
  for (int number = 0; number < 12 * size; ++number) {
    const auto from = static_cast<int>(random() % size);
    const auto to = static_cast<int>((from + 1 + (random() % (size - 1))) % size);
    const std::size_t count = random() % (random() % 5 == 0 ? 40'000 : 10);
    all.push_back({from, to, static_cast<int>(random() % 3), std::vector(count, number)});
  }
  return all;
}

MessageInfo receive_in_form(const Group& world, std::uint64_t form, Envelope asked,
                            std::vector<int>& values) {
  MessageInfo info;
  if (form == 0) info = world.recv(resizing(values), asked);
  if (form == 1) info = world.recv_up_to(values, asked);
  if (form == 2) world.irecv_up_to(values, asked, info).wait();
  if (form == 3) info = world.probe(asked);
  values.resize(info.count);
  if (form == 3) world.recv(values, {info.source, info.tag});
  return info;
}

// Each rank asks for its messages in an order of its own, with or without wildcards. It must get
// the oldest that fits from that sender.
TEST_P(Matching, RandomReceivesTakeTheOldestMessageThatFits) {
  NEEDS_RANKS(size > 1);
  std::mt19937_64 random(test_seed());
  std::mt19937_64 own_random(random() + rank);
  for (int trial = 0; trial < 4; ++trial) {
    const std::vector all = draw_messages(random, size);
    std::vector<Request> sends;
    std::vector<const Sent*> due;
    for (const Sent& each : all) {
      if (each.from == rank) sends.push_back(world.isend(each.values, {each.to, each.tag}));
      if (each.to == rank) due.push_back(&each);
    }
    while (!due.empty()) {
      const Sent& wanted = *due[own_random() % due.size()];
      const Envelope asked(own_random() % 2 == 0 ? kAnySource : wanted.from,
                           own_random() % 3 == 0 ? kAnyTag : wanted.tag);
      std::vector<int> values(40'000);
      const MessageInfo info = receive_in_form(world, own_random() % 4, asked, values);
      const auto oldest = std::ranges::find_if(due, [&](const Sent* each) {
        return each->from == info.source && (asked.tag == kAnyTag || each->tag == asked.tag);
      });
      ASSERT_NE(oldest, due.end());
      EXPECT_TRUE(asked.rank == kAnySource || asked.rank == info.source);
      EXPECT_EQ(info.tag, (*oldest)->tag);
      EXPECT_EQ(info.dtype, DType::i32);
      EXPECT_EQ(values, (*oldest)->values);
      due.erase(oldest);
    }
    for (const Request& send : sends) send.wait();
    EXPECT_FALSE(world.try_probe({kAnySource, kAnyTag}));
    world.barrier();
  }
}

TEST_P(Matching, PostedReceivesAreFilledByTagInAnyOrder) {
  NEEDS_RANKS(size > 1);
  std::array<std::vector<int>, 4> received;
  std::vector<Request> receives;
  for (int tag = 0; tag < 4; ++tag) {
    received[tag].resize(20'000);
    receives.push_back(
        world.irecv(received[tag], {tag % 2 == 0 ? kAnySource : (rank + 1) % size, tag}));
  }
  for (const int tag : {3, 1, 0, 2}) {
    const std::vector message(20'000, tag);
    world.send(message, {(rank + size - 1) % size, tag});
  }
  for (int tag = 0; tag < 4; ++tag) {
    receives[tag].wait();
    EXPECT_EQ(received[tag], std::vector(20'000, tag));
  }
}

TEST_P(Matching, PollingFindsAMessageOfStructs) {
  NEEDS_RANKS(size > 1);
  using Task = std::array<double, 3>;
  const std::vector own(rank, Task{1, 2, 3});
  if (rank > 0) world.send(own, {0, rank});
  for (int left = rank == 0 ? size - 1 : 0; left > 0;) {
    const std::optional waiting = world.try_probe({kAnySource, kAnyTag});
    if (!waiting) continue;
    EXPECT_EQ(waiting->count, waiting->source * sizeof(Task));
    std::vector<Task> tasks;
    const MessageInfo info = world.recv(resizing(tasks), {waiting->source, waiting->tag});
    EXPECT_EQ(info.count, tasks.size());
    EXPECT_EQ(tasks, std::vector(waiting->tag, Task{1, 2, 3}));
    --left;
  }
}

TEST_P(Matching, AMessageThatIsTooLongIsNamed) {
  NEEDS_RANKS(size == 2);
  std::vector<int> room(3);
  const std::vector<int> message(4);
  if (rank == 0) world.send(message, 1);
  if (rank == 1) {
    EXPECT_TRUE(fails(ErrorCode::mismatch, {"rank 0 sends 4 i32", "has room for 3"},
                      [&] { std::ignore = world.recv_up_to(room, kAnySource); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_P(Matching, AReceiveThatTimesOutNamesTheTagThatCameInstead) {
  NEEDS_RANKS(size == 2);
  std::vector<int> values(1);
  if (rank == 0) world.send(values, {1, 7});
  MPI_Barrier(MPI_COMM_WORLD);
  if (rank == 1) {
    world.set_timeout(std::chrono::milliseconds(100));
    EXPECT_TRUE(fails(ErrorCode::timeout, {"rank 0 has sent a message with the tag 7"},
                      [&] { world.recv(values, {0, 8}); }));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

TEST_P(Matching, AReceiveThatWaitsOnItsStreamHoldsUpNoOtherTag) {
  NEEDS_RANKS(size == 2);
  std::vector<int> first(30'000, rank);
  std::vector<int> second(1, 2 * rank);
  const Stream side = context.make_stream("side");
  if (rank == 0) {
    world.barrier({side});
    world.recv(first, {1, 1}, {side});
    world.recv(second, {1, 2});
    world.send(second, 1);
  } else {
    const std::array sends = {world.isend(first, {0, 1}), world.isend(second, {0, 2})};
    std::vector<int> reply(1);
    world.recv(reply, 0);
    world.barrier();
    for (const Request& send : sends) send.wait();
  }
  side.synchronize();
  EXPECT_EQ(first, std::vector(30'000, 1));
  EXPECT_EQ(second[0], 2);
}

RUN_IN_ALL_PLACEMENTS(Matching);

using Envelopes = WithContext;

// Two of these are more than a rank keeps.
constexpr std::size_t kLongMessage = std::size_t{130} << 20;

TEST_F(Envelopes, AWildcardLeavesWhatItCannotKeepWithItsSender) {
  NEEDS_RANKS(size == 4);
  std::vector<std::uint8_t> data(rank < 3 ? kLongMessage : 0, static_cast<std::uint8_t>(rank));
  std::vector<int> word(1);
  if (rank == 1 || rank == 2) world.send(data, {0, 1});
  if (rank == 3) {
    world.recv(word, 0);
    fall_behind();
    world.send(word, {0, 0});
  }
  if (rank != 0) return;
  for (const int sender : {1, 2}) EXPECT_EQ(world.probe({sender, 1}).count, kLongMessage);
  for (int look = 0; look < 4; ++look) EXPECT_FALSE(world.try_probe({kAnySource, 9}));
  world.send(word, 3);
  EXPECT_EQ(world.recv_up_to(word, {kAnySource, 0}).source, 3);
  for (const int sender : {2, 1}) {
    world.recv(data, {sender, 1});
    EXPECT_EQ(data.back(), sender);
  }
}

TEST_F(Envelopes, AReceiveBehindTooMuchFromItsSenderSaysSo) {
  NEEDS_RANKS(size == 2);
  std::vector<std::uint8_t> data(rank == 1 ? kLongMessage : 1);
  const Group own = world.duplicate();
  EXPECT_TRUE(fails(rank == 0 ? ErrorCode::out_of_memory : ErrorCode::peer_failed,
                    {"the tag 1", "more than 256.0 MiB"}, [&] {
                      if (rank == 0) own.recv(data, {1, 2});
                      for (const int tag : {1, 1}) own.send(data, {0, tag});
                    }));
}

TEST_F(Envelopes, ThatCannotBeRightAreRefused) {
  std::vector<int> values(1);
  EXPECT_TRUE(
      refused({"tag of a send is -3"}, [&] { world.send(values, {(rank + 1) % size, -3}); }));
  EXPECT_TRUE(
      refused({"tag of a receive is -3"}, [&] { world.recv(values, {(rank + 1) % size, -3}); }));
  const Group alone = world.split(rank);
  EXPECT_TRUE(refused({"the group has none"}, [&] { alone.recv(values, kAnySource); }));
}

}  // namespace
}  // namespace meshard::test
