// Random calls against a one-process reference. All ranks draw the same calls from one seed, and
// each draws its own buffer kinds and streams from another.

#include <algorithm>
#include <cstring>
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

  Operand(const Group& owner, std::size_t count, DType dtype, bool in_library, std::size_t shift)
      : buffer_(
            owner.allocate(in_library ? (count * size_of(dtype)) + (3 * kMargin) : 0, DType::u8)),
        private_(in_library ? 0 : (count * size_of(dtype)) + (3 * kMargin)),
        bytes_(in_library ? buffer_.as<std::uint8_t>() : std::span(private_)),
        begin_(kMargin + shift),
        view_(&bytes_[begin_], count, dtype) {
    std::fill(bytes_.begin(), bytes_.end(), kGuard);
  }

  [[nodiscard]] View view() const { return view_; }

  [[nodiscard]] bool guards_intact() const {
    const auto is_guard = [](std::uint8_t byte) { return byte == kGuard; };
    return std::ranges::all_of(bytes_.first(begin_), is_guard) &&
           std::ranges::all_of(bytes_.subspan(begin_ + view_.bytes()), is_guard);
  }

 private:
  static constexpr std::uint8_t kGuard = 0x5A;

  Buffer buffer_;
  std::vector<std::uint8_t> private_;
  std::span<std::uint8_t> bytes_;
  std::size_t begin_;
  View view_;
};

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
    /// 0: no rank uses library buffers; 1: all do; 2: each draws for each buffer.
    int library;
  };

  Trial draw(std::size_t longest) {
    Trial trial{.kind = static_cast<Kind>(shared() % 3),
                .slice = shared() % ((longest >> (shared() % 4 * 3)) + 1),
                .from = kFloatDTypes[shared() % 4],
                .to = kFloatDTypes[shared() % 4],
                .op = shared() % 2 == 0 ? Op::sum : Op::avg,
                .in_place = false,
                .accumulate = false,
                .library = static_cast<int>(shared() % 3)};
    if (shared() % 2 == 0) trial.to = trial.from;
    trial.in_place = trial.from == trial.to && own() % 2 == 0;
    trial.accumulate = trial.kind == Kind::reduce_scatter && !trial.in_place && own() % 2 == 0;
    return trial;
  }

  Operand operand(const Group& owner, const Trial& trial, std::size_t count, DType dtype) {
    const bool in_library = trial.library == 2 ? own() % 2 == 0 : trial.library == 1;
    return {owner, count, dtype, in_library, own() % Operand::kMargin};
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
      group.reduce_scatter(input, output, {trial.op, trial.accumulate, stream});
    } else {
      group.all_reduce(input, output, {trial.op, stream});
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
    for (std::vector<double>& each : inputs) each = random_values(values, trial.from, in_count);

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
      std::memset(input.data(), 0xFF, input.bytes());
    }
    EXPECT_TRUE(holds(output, expected(group, trial, inputs, old)));
    EXPECT_TRUE(first.guards_intact() && second.guards_intact());
  }

  void run(const Group& group, const Group& owner, int trials, std::size_t longest) {
    for (int number = 0; number < trials; ++number) {
      const Trial trial = draw(longest);
      SCOPED_TRACE(testing::Message() << group.name() << " trial " << number << ": kind "
                                      << static_cast<int>(trial.kind) << ", " << trial.slice
                                      << " of " << name_of(trial.from) << ", in place "
                                      << trial.in_place << ", library " << trial.library);
      check(group, owner, trial);
    }
  }

  std::mt19937_64 shared{static_cast<std::uint64_t>(100 + size)};
  std::mt19937_64 own{static_cast<std::uint64_t>(rank)};
  Stream side = context.make_stream("side");
};

TEST_P(RandomCalls, OnAllRanks) { run(world, world, 100, 3000); }

TEST_P(RandomCalls, BeyondOneDefaultChunk) {
  NEEDS_RANKS(size <= 3);
  for (const Kind kind : {Kind::all_gather, Kind::reduce_scatter, Kind::all_reduce}) {
    Trial trial = draw(0);
    trial.kind = kind;
    trial.accumulate = false;
    trial.slice = kind == Kind::all_reduce ? 210'003 : 70'001;
    trial.library = GetParam().options.chunk_bytes < 1024 ? 1 : trial.library;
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
