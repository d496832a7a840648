// Random calls against a one-process reference. All ranks draw the same calls from one seed, and
// each draws its own buffer kinds and streams from another.

#include <algorithm>
#include <cmath>
#include <map>

#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {
namespace {

enum class Kind { all_gather, reduce_scatter, all_reduce };

/// A view in a library buffer or in the application's memory, with guard bytes around it.
class Operand {
 public:
  static constexpr std::size_t kMargin = 64;

  static std::size_t bytes_for(std::size_t count, DType dtype) {
    return (count * size_of(dtype)) + (3 * kMargin);
  }

  /// A GPU needs the dtype's alignment.
  Operand(Buffer buffer, std::size_t count, DType dtype, std::size_t shift)
      : buffer_(std::move(buffer)),
        begin_(kMargin + (on_gpu() ? shift - (shift % size_of(dtype)) : shift)),
        view_(buffer_.view().slice(begin_, 0).data(), count, dtype, tested_device()) {
    const std::vector guards(bytes_for(count, dtype), kGuard);
    cast(guards, buffer_);
  }

  [[nodiscard]] View view() const { return view_; }

  [[nodiscard]] bool guards_intact() const {
    std::vector<std::uint8_t> bytes(buffer_.view().count());
    cast(buffer_, bytes);
    const auto is_guard = [](std::uint8_t byte) { return byte == kGuard; };
    return std::ranges::all_of(std::span(bytes).first(begin_), is_guard) &&
           std::ranges::all_of(std::span(bytes).subspan(begin_ + view_.bytes()), is_guard);
  }

 private:
  static constexpr std::uint8_t kGuard = 0x5A;

  Buffer buffer_;
  std::size_t begin_;
  View view_;
};

enum class Memory { own, library, mixed, symmetric };

class RandomCalls : public Placed {
 protected:
  struct Trial {
    Kind kind;
    std::size_t slice;
    DType from;
    DType to;
    Op op;
    bool in_place;
    bool accumulate;
    Memory memory;
    SumOrder order;
  };

  /// Symmetric buffers are used alike on all ranks.
  std::mt19937_64& chooser(const Trial& trial) {
    return trial.memory == Memory::symmetric ? shared : own;
  }

  Trial draw(std::size_t longest) {
    Trial trial{.kind = static_cast<Kind>(shared() % 3),
                .slice = shared() % ((longest >> (shared() % 4 * 3)) + 1),
                .from = kFloatDTypes[shared() % 4],
                .to = kFloatDTypes[shared() % 4],
                .op = shared() % 2 == 0 ? Op::sum : Op::avg,
                .in_place = false,
                .accumulate = false,
                .memory = static_cast<Memory>(shared() % 4),
                .order = static_cast<SumOrder>(shared() % 3)};
    if (shared() % 2 == 0) trial.to = trial.from;
    // Whole slices for all ranks take paths of their own.
    if (shared() % 4 == 0) trial.slice -= trial.slice % (64 * static_cast<std::size_t>(size));
    trial.accumulate = trial.kind == Kind::reduce_scatter && shared() % 3 == 0;
    trial.in_place = trial.from == trial.to && !trial.accumulate && chooser(trial)() % 2 == 0;
    return trial;
  }

  Operand operand(const Group& owner, const Trial& trial, std::size_t count, DType dtype) {
    const bool in_library =
        trial.memory == Memory::mixed ? own() % 2 == 0 : trial.memory != Memory::own;
    const std::size_t bytes = Operand::bytes_for(count, dtype);
    Buffer buffer = owner.allocate(in_library ? bytes : 0, DType::u8,
                                   {.symmetric = trial.memory == Memory::symmetric});
    if (!in_library) buffer = context.allocate(bytes, DType::u8);
    return {std::move(buffer), count, dtype, chooser(trial)() % Operand::kMargin};
  }

  /// Where NCCL may choose the order, the values are whole numbers whose sums do not round.
  std::vector<double> draw_input(std::mt19937_64& random, const Group& group, const Trial& trial,
                                 std::size_t count) {
    const bool ordered = trial.order == SumOrder::ordered ||
                         (trial.order == SumOrder::automatic && size_of(trial.from) == 2 &&
                          nodes_of(group).size() == 1);
    if (!on_gpu() || ordered || trial.kind == Kind::all_gather) {
      return random_values(random, trial.from, count);
    }
    std::vector<double> values(count);
    for (double& value : values) value = static_cast<double>(random() % 61) - 30;
    return values;
  }

  [[nodiscard]] std::vector<std::vector<int>> nodes_of(const Group& group) const {
    std::vector<std::vector<int>> nodes;
    std::map<int, std::size_t> index;
    for (int member = 0; member < group.size(); ++member) {
      const auto entry = index.try_emplace(context.node_of(group.ranks()[member]), nodes.size());
      if (entry.second) nodes.emplace_back();
      nodes[entry.first->second].push_back(member);
    }
    return nodes;
  }

  std::vector<double> expected(const Group& group, const Trial& trial,
                               std::vector<std::vector<double>> inputs, std::vector<double> old) {
    if (trial.kind == Kind::all_gather) {
      std::vector<double> all;
      for (const std::vector<double>& input : inputs) {
        for (const double value : input) all.push_back(round_to(trial.to, value));
      }
      return all;
    }
    for (std::vector<double>& input : inputs) {
      if (trial.kind != Kind::reduce_scatter) break;
      const auto slice = std::span(input).subspan(group.rank() * trial.slice, trial.slice);
      input = std::vector(slice.begin(), slice.end());
    }
    return ReferenceReduction{.inputs = std::move(inputs),
                              .nodes = nodes_of(group),
                              .input_dtype = trial.from,
                              .output_dtype = trial.to,
                              .divisor = trial.op == Op::avg ? group.size() : 1.0,
                              .added = std::move(old)}
        .result();
  }

  void call(const Group& group, const Trial& trial, View input, View output) {
    const Stream stream = own() % 2 == 0 ? side : Stream();
    if (trial.kind == Kind::all_gather) {
      group.all_gather(input, output, {stream});
    } else if (trial.kind == Kind::reduce_scatter) {
      group.reduce_scatter(input, output, {trial.op, trial.accumulate, stream, trial.order});
    } else {
      group.all_reduce(input, output, {trial.op, stream, trial.order});
    }
    side.synchronize();
  }

  /// `owner` allocates the library buffers.
  void check(const Group& group, const Group& owner, const Trial& trial) {
    const std::size_t whole = trial.slice * group.size();
    const std::size_t in_count = trial.kind == Kind::reduce_scatter ? whole : trial.slice;
    const std::size_t out_count = trial.kind == Kind::all_gather ? whole : trial.slice;
    std::mt19937_64 values(shared());
    std::vector<std::vector<double>> inputs(group.size());
    for (std::vector<double>& each : inputs) each = draw_input(values, group, trial, in_count);

    const Operand first = operand(owner, trial, in_count, trial.from);
    const Operand second = operand(owner, trial, out_count, trial.to);
    View input = first.view();
    View output = second.view();
    if (trial.in_place && trial.kind == Kind::all_gather) {
      input = output.slice(group.rank() * in_count, in_count);
    } else if (trial.in_place) {
      output = input.slice(in_count == out_count ? 0 : group.rank() * out_count, out_count);
    }
    const std::vector<double> old = random_values(own, trial.to, trial.accumulate ? out_count : 0);
    write(old, output);
    write(inputs[group.rank()], input);

    call(group, trial, input, output);
    if (!trial.in_place) {
      EXPECT_TRUE(holds(input, inputs[group.rank()]));
      // The buffer is the caller's again at once: a peer that still read it would get this.
      write(std::vector(in_count, std::nan("")), input);
    }
    EXPECT_TRUE(holds(output, expected(group, trial, inputs, old)));
    EXPECT_TRUE(first.guards_intact() && second.guards_intact());
  }

  void run(const Group& group, const Group& owner, int trials, std::size_t longest) {
    for (int number = 0; number < trials; ++number) {
      const Trial trial = draw(longest);
      SCOPED_TRACE(testing::Message()
                   << group.name() << " trial " << number << ": kind "
                   << static_cast<int>(trial.kind) << ", " << trial.slice << " of "
                   << name_of(trial.from) << ", in place " << trial.in_place << ", memory "
                   << static_cast<int>(trial.memory) << ", " << name_of(trial.order));
      check(group, owner, trial);
    }
  }

  std::mt19937_64 shared{(test_seed() * 1000) + 100 + size};
  std::mt19937_64 own{(test_seed() * 1000) + rank};
  Stream side = context.make_stream("side");
};

TEST_P(RandomCalls, OnAllRanks) { run(world, world, 100, 3000); }

TEST_P(RandomCalls, BeyondOneDefaultChunk) {
  NEEDS_RANKS(size <= 3);
  if (is_simulated()) GTEST_SKIP() << "its staging memory is small, and the other tests pass it";
  for (const Kind kind : {Kind::all_gather, Kind::reduce_scatter, Kind::all_reduce}) {
    Trial trial = draw(0);
    trial.kind = kind;
    trial.accumulate = false;
    trial.slice = kind == Kind::all_reduce ? 210'003 : 70'001;
    if (GetParam().options.chunk_bytes < 1024) trial.memory = Memory::library;
    check(world, world, trial);
  }
}

TEST_P(RandomCalls, OnShuffledSubgroups) {
  NEEDS_RANKS(size >= 3);
  std::vector<int> order = world.ranks();
  std::shuffle(order.begin(), order.end(), shared);
  const Mesh mesh(context, {{"outer", kRest}, {"inner", size % 2 == 0 ? 2 : 1}}, {order});
  const Group outer = mesh.group("outer");
  const Group inner = mesh.group("inner");
  run(outer, outer, 15, 3000);
  // Buffers of a wider group are read in place, and those of a narrower one must not be.
  run(inner, world, 15, 3000);
  run(mesh.group({"inner", "outer"}), inner, 15, 3000);
}

RUN_IN_ALL_PLACEMENTS(RandomCalls);

}  // namespace
}  // namespace meshard::test
