// Random calls against a one-process reference. All ranks draw the same calls from one seed, and
// each draws its own buffer kinds, alignments and streams from another.

#include <algorithm>

#include "comm/trial.hpp"
#include "support/ranks.hpp"

namespace meshard::test {
namespace {

/// A view in a buffer, with guard bytes around it.
class Operand {
 public:
  static constexpr std::size_t kMargin = 64;

  static std::size_t bytes_for(std::size_t count, DType dtype) {
    return (count * size_of(dtype)) + (3 * kMargin);
  }

  Operand(Buffer buffer, std::size_t count, DType dtype, std::size_t shift)
      : buffer_(std::move(buffer)),
        begin_(kMargin + shift - (on_gpu() ? shift % alignment_on_a_gpu(dtype) : 0)),
        view_(buffer_.view().slice(begin_, 0).data(), count, dtype, tested_device()) {
    const Bytes guards(buffer_.view().count(), kGuard);
    cast(guards, buffer_);
  }

  [[nodiscard]] View view() const { return view_; }

  [[nodiscard]] bool guards_intact() const {
    Bytes bytes(buffer_.view().count());
    cast(buffer_, bytes);
    const auto is_guard = [](std::uint8_t byte) { return byte == kGuard; };
    return std::ranges::all_of(std::span(bytes).first(begin_), is_guard) &&
           std::ranges::all_of(std::span(bytes).subspan(begin_ + view_.bytes()), is_guard);
  }

 private:
  static constexpr std::uint8_t kGuard = 0x5A;

  static std::size_t alignment_on_a_gpu(DType dtype) {
    return std::max<std::size_t>(size_of(dtype) / (is_complex(dtype) ? 2 : 1), 1);
  }

  Buffer buffer_;
  std::size_t begin_;
  View view_;
};

class RandomCalls : public Placed {
 protected:
  enum class Memory { own, library, mixed, symmetric };

  /// Symmetric buffers are used alike on all ranks.
  std::mt19937_64& chooser(Memory memory) { return memory == Memory::symmetric ? shared : own; }

  Operand operand(const Group& owner, Memory memory, std::size_t count, DType dtype) {
    const bool in_library = memory == Memory::mixed ? own() % 2 == 0 : memory != Memory::own;
    std::size_t bytes = Operand::bytes_for(count, dtype);
    const bool symmetric = memory == Memory::symmetric;
    if (symmetric) owner.all_reduce({&bytes, 1}, {&bytes, 1}, {Op::max});
    Buffer buffer = owner.allocate(in_library ? bytes : 0, DType::u8, {.symmetric = symmetric});
    if (!in_library) buffer = context.allocate(bytes, DType::u8);
    return {std::move(buffer), count, dtype, chooser(memory)() % Operand::kMargin};
  }

  /// Whether NCCL may choose the order.
  [[nodiscard]] bool in_any_order(const Group& group, const Trial& trial) const {
    const bool ordered = trial.order == SumOrder::ordered ||
                         (trial.order == SumOrder::automatic && size_of(trial.from) == 2 &&
                          nodes_of(context, group).size() == 1);
    return on_gpu() && trial.reduces() && !ordered;
  }

  /// `owner` allocates the library buffers.
  void check(const Group& group, const Group& owner, const Trial& trial) {
    const int member = group.rank();
    const auto memory = static_cast<Memory>(shared() % 4);
    const bool wants_in_place = chooser(memory)() % 2 == 0;
    const std::size_t in_count = trial.input_count(member);
    const std::size_t out_count = trial.output_count(member);
    // The other ranks of a rooted call lack a view, and so would use a symmetric buffer
    // differently.
    const bool in_place = wants_in_place && trial.has_form_in_place() && in_count > 0 &&
                          out_count > 0 &&
                          (memory != Memory::symmetric || trial.kind == Kind::all_reduce ||
                           trial.kind == Kind::all_gather || trial.kind == Kind::reduce_scatter);
    SCOPED_TRACE(testing::Message() << group.name() << ": " << trial << ", in place " << in_place
                                    << ", memory " << static_cast<int>(memory));
    std::mt19937_64 values(shared());
    std::vector<Bytes> inputs(group.size());
    for (int each = 0; each < group.size(); ++each) {
      inputs[each] = trial.draw_values(values, trial.from, trial.input_count(each),
                                       in_any_order(group, trial));
    }

    const Operand first = operand(owner, memory, in_count, trial.from);
    const Operand second = operand(owner, memory, out_count, trial.to);
    View input = first.view();
    View output = second.view();
    if (in_place && in_count < out_count)
      input = output.slice(trial.start_in_place(member), in_count);
    if (in_place && in_count >= out_count)
      output = input.slice(trial.start_in_place(member), out_count);
    const Bytes old = trial.draw_values(own, trial.to, trial.accumulate ? out_count : 0, false);
    put_bytes(old, output);
    put_bytes(inputs[member], input);

    trial.call(group, input, output, own() % 2 == 0 ? side : Stream());
    side.synchronize();
    if (!in_place) {
      EXPECT_TRUE(has_bytes(input, inputs[member]));
      // The buffer is the caller's again at once: a peer that still read it would get this.
      put_bytes(Bytes(input.bytes(), 0xFF), input);
    }
    EXPECT_TRUE(has_bytes(output, trial.expected(member, inputs, nodes_of(context, group), old)));
    EXPECT_TRUE(first.guards_intact() && second.guards_intact());
  }

  /// Each kind that many times.
  void run(const Group& group, const Group& owner, int times, std::size_t longest) {
    for (int number = 0; number < times * static_cast<int>(Kind::count); ++number) {
      const auto kind = static_cast<Kind>(number % static_cast<int>(Kind::count));
      check(group, owner, Trial(shared, group.size(), longest, kind));
    }
  }

  std::mt19937_64 shared{(test_seed() * 1000) + size + std::hash<std::string>()(GetParam().name)};
  std::mt19937_64 own{(test_seed() * 1000) + rank};
  Stream side = context.make_stream("side");
};

TEST_P(RandomCalls, OnAllRanks) { run(world, world, size < 6 ? 12 : 6, 3000); }

TEST_P(RandomCalls, BeyondADefaultChunk) {
  NEEDS_RANKS(size <= 3 && GetParam().options.chunk_bytes == ContextOptions().chunk_bytes);
  if (is_simulated()) GTEST_SKIP() << "its staging memory is small, and the other tests pass it";
  run(world, world, 4, 300'000);
}

// The first calls of a kind and size try each way of passing the data in turn.
TEST_P(RandomCalls, RepeatedThroughAllWaysOfCopying) {
  NEEDS_RANKS(size <= 3 && !on_gpu() && GetParam().options.chunk_bytes == 4096);
  for (int number = 0; number < 4 * static_cast<int>(Kind::count); ++number) {
    const Trial trial(shared, size, 40'000, static_cast<Kind>(number / 4));
    for (int time = 0; time < 6; ++time) check(world, world, trial);
  }
}

TEST_P(RandomCalls, OnShuffledSubgroups) {
  NEEDS_RANKS(size >= 3);
  std::vector<int> order = world.ranks();
  std::shuffle(order.begin(), order.end(), shared);
  const Mesh mesh(context, {{"outer", kRest}, {"inner", size % 2 == 0 ? 2 : 1}}, {order});
  const Group outer = mesh.group("outer");
  const Group inner = mesh.group("inner");
  run(outer, outer, 2, 3000);
  // Buffers of a wider group are read in place, and those of a narrower one must not be.
  run(inner, world, 2, 3000);
  run(mesh.group({"inner", "outer"}), inner, 2, 3000);
}

// Calls that are over for one rank before the others have begun must not overtake each other.
TEST_P(RandomCalls, BackToBackWithALateRank) {
  std::vector<Trial> trials;
  std::vector<std::vector<Bytes>> inputs;
  std::vector<std::array<Operand, 2>> operands;
  for (int number = 0; number < 40; ++number) {
    const std::array kinds = {Kind::broadcast, Kind::gather, Kind::reduce, Kind::scatter,
                              Kind::exchange};
    Trial& trial = trials.emplace_back(shared, size, 200, kinds[number / 8]);
    trial.root = number / 8 % size;
    inputs.emplace_back();
    for (int each = 0; each < size; ++each) {
      inputs.back().push_back(trial.draw_values(shared, trial.from, trial.input_count(each),
                                                in_any_order(world, trial)));
    }
    operands.push_back({operand(world, Memory::own, trial.input_count(rank), trial.from),
                        operand(world, Memory::own, trial.output_count(rank), trial.to)});
    put_bytes(inputs.back()[rank], operands.back()[0].view());
  }
  for (std::size_t number = 0; number < trials.size(); ++number) {
    if (number % 8 == 0 && rank == size - 1) fall_behind();
    trials[number].call(world, operands[number][0].view(), operands[number][1].view(), {});
  }
  for (std::size_t number = 0; number < trials.size(); ++number) {
    EXPECT_TRUE(
        has_bytes(operands[number][1].view(),
                  trials[number].expected(rank, inputs[number], nodes_of(context, world), {})))
        << trials[number];
  }
}

RUN_IN_ALL_PLACEMENTS(RandomCalls);

}  // namespace
}  // namespace meshard::test
