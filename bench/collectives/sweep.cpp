// Times an operation over a range of sizes, alone or in turn with MPI or NCCL.

#include "sweep.hpp"

#include <algorithm>
#include <functional>

#include "core/arithmetic.hpp"
#include "core/deadline.hpp"
#include "core/fail.hpp"
#include "pattern.hpp"
#include "peer.hpp"
#include "report.hpp"

namespace meshard::bench {
namespace {

/// An input and an output for the largest size, for meshard or else for the peer. On GPUs, both
/// get the same kind of memory. MPI has no buffers of its own, and always gets ordinary ones.
class Buffers {
 public:
  Buffers(const Context& context, const Job& largest, Peer* peer = nullptr) {
    const bool from_the_library =
        largest.options.library_buffers && (peer == nullptr || context.gpu());
    const auto make = [&](std::vector<std::byte>& plain, Buffer& buffer, DType dtype) -> View {
      if (from_the_library && peer != nullptr && largest.is_symmetric()) {
        return registered_.emplace_back(context, *peer, largest.whole, dtype, true).view();
      }
      if (from_the_library) {
        buffer =
            context.world().allocate(largest.whole, dtype, {.symmetric = largest.is_symmetric()});
      } else if (context.gpu()) {
        buffer = context.allocate(largest.whole, dtype);
      } else {
        // At a page's start, or malloc's choice of places would decide how fast memcpy is for MPI.
        plain.resize((largest.whole * size_of(dtype)) + detail::kPage);
        const auto address = reinterpret_cast<std::uintptr_t>(plain.data());
        return {plain.data() + (detail::round_up(address, detail::kPage) - address), largest.whole,
                dtype};
      }
      return buffer;
    };
    input = make(plain_[0], buffers_[0], largest.options.dtype);
    output = make(plain_[1], buffers_[1], largest.options.out_dtype);
  }

  View input;
  View output;

 private:
  std::array<std::vector<std::byte>, 2> plain_;
  std::array<Buffer, 2> buffers_;
  std::vector<PeerBuffer> registered_;
};

/// One way to do a job, and its times.
struct Contestant {
  View input;
  View output;
  std::function<void(ConstView, View)> run;
  /// In place, each call of a run works on the last one's result, so only a single call can be
  /// checked. It is the same on all ranks, also on those that lack one of the views.
  bool reuses_its_output = false;
  std::vector<double> microseconds{};
  std::uint64_t wrong = 0;

  [[nodiscard]] Timing timing() {
    // Not by the library that is being checked.
    MPI_Allreduce(MPI_IN_PLACE, microseconds.data(), static_cast<int>(microseconds.size()),
                  MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_UINT64_T, MPI_SUM, MPI_COMM_WORLD);
    std::ranges::sort(microseconds);
    const std::size_t count = microseconds.size();
    return {(microseconds[(count - 1) / 2] + microseconds[count / 2]) / 2, wrong};
  }
};

class Bench {
 public:
  Bench(const Context& context, const Options& options, const Job& largest)
      : context_(context),
        world_(context.world()),
        options_(options),
        pattern_(options, context.rank(), context.size()),
        stream_(context.gpu() ? context.make_stream("bench") : Stream()),
        ours_(context, largest) {
    if (options.compare.empty()) return;
    peer_ = options.compare == "mpi" ? make_mpi_peer() : make_nccl_peer(context, stream_);
    theirs_.emplace(context, largest, peer_.get());
  }

  [[nodiscard]] std::string peer_version() const { return peer_ ? peer_->version() : ""; }

  Result measure(const Job& job) {
    std::function run_ours = [&](ConstView input, View output) {
      job.run(world_, input, output, stream_);
    };
    if (options_.redistributes) run_ours = plan_rows_to_columns(job);
    const auto place_of = [&](std::size_t count) {
      return ours_.input.slice(count < job.whole ? std::min(job.own_start(), job.whole - count) : 0,
                               count);
    };
    std::vector apart_race = {apart(ours_, job, run_ours)};
    std::vector<Contestant> in_place_race;
    if (job.has_form_in_place())
      in_place_race.push_back(
          {place_of(job.input_count), place_of(job.output_count), run_ours, true});

    std::optional<PeerJob> peer_job;
    // MPI's broadcast works in place only, so that is the form that races it.
    Result result{.compares_in_place =
                      job.collective == Collective::broadcast && job.has_form_in_place()};
    std::vector<Contestant>& with_peer = result.compares_in_place ? in_place_race : apart_race;
    if (theirs_ && peer_->prepare(job)) {
      const PeerJob& compared = peer_job.emplace(context_, *peer_, job);
      Contestant& peer = with_peer.emplace_back(
          apart(*theirs_, job, [&](ConstView input, View output) { compared.run(input, output); }));
      if (result.compares_in_place) peer.output = theirs_->input.slice(0, job.output_count);
    }
    if (options_.one_form && result.compares_in_place) {
      apart_race.clear();
    } else if (options_.one_form) {
      in_place_race.clear();
    }
    race(job, apart_race);
    race(job, in_place_race);
    result.ours = (apart_race.empty() ? in_place_race : apart_race)[0].timing();
    if (!in_place_race.empty())
      result.in_place = apart_race.empty() ? result.ours : in_place_race[0].timing();
    if (peer_job) result.peer = with_peer[1].timing();
    return result;
  }

 private:
  [[nodiscard]] std::function<void(ConstView, View)> plan_rows_to_columns(const Job& job) const {
    const Mesh mesh(context_, {{"all", kRest}});
    const auto height = static_cast<std::int64_t>(job.tile_rows);
    const auto width = static_cast<std::int64_t>(job.tile_columns);
    const Shape shape = {job.size * height, job.size * width};
    const auto rows = DistTensor::wrap(mesh, shape, {Shard(0)}, {ours_.input, {height, shape[1]}});
    const auto columns =
        DistTensor::wrap(mesh, shape, {Shard(1)}, {ours_.output, {shape[0], width}});
    return [=, this, plan = Redistribution(rows, columns)](ConstView /*rows*/, View /*columns*/) {
      plan.run(rows, columns, {.stream = stream_});
    };
  }

  static Contestant apart(const Buffers& buffers, const Job& job,
                          std::function<void(ConstView, View)> run) {
    return {buffers.input.slice(0, job.input_count), buffers.output.slice(0, job.output_count),
            std::move(run)};
  }

  void race(const Job& job, std::vector<Contestant>& contestants) {
    for (int warm_up = 0; warm_up < options_.warm_ups; ++warm_up) {
      for (Contestant& each : contestants) time_calls(job, each, 1);
    }
    const int runs = options_.back_to_back ? kRunsBackToBack : options_.iterations;
    const int calls = options_.back_to_back ? options_.iterations : 1;
    for (int run = 0; run < runs; ++run) {
      for (Contestant& each : contestants) {
        each.microseconds.push_back(time_calls(job, each, calls));
        if (calls > 1 && each.reuses_its_output) time_calls(job, each, 1);
      }
    }
  }

  /// The mean time of calls in a row, in microseconds. Also checks their result.
  double time_calls(const Job& job, Contestant& contestant, int calls) {
    // New inputs, since unchanged ones would stay in the readers' caches.
    pattern_.fill(contestant.input, ++turn_);
    // The ranks leave the second closer together, since they come to it together.
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Barrier(MPI_COMM_WORLD);
    const detail::Clock::time_point start = detail::Clock::now();
    for (int call = 0; call < calls; ++call) contestant.run(contestant.input, contestant.output);
    if (stream_ && !options_.host_time) stream_.synchronize();
    const std::chrono::duration<double, std::micro> taken = detail::Clock::now() - start;
    if (options_.host_time) stream_.synchronize();
    // Or a rank that is done would take a core from one that is still timed.
    MPI_Barrier(MPI_COMM_WORLD);
    if (calls == 1 || !contestant.reuses_its_output) {
      contestant.wrong += pattern_.check(job, contestant.output, turn_);
    }
    return taken.count() / calls;
  }

  const Context& context_;
  Group world_;
  const Options& options_;
  Pattern pattern_;
  Stream stream_;  ///< None on the host, where calls block.
  Buffers ours_;
  std::unique_ptr<Peer> peer_;
  std::optional<Buffers> theirs_;
  std::size_t turn_ = 0;
};

std::vector<Job> list_jobs(const Context& context, const Options& options) {
  std::vector<Job> jobs;
  for (std::size_t bytes = options.min_bytes; bytes <= options.max_bytes;
       bytes = std::max<std::size_t>(bytes * options.factor, 1)) {
    const Job job(options, bytes, context.rank(), context.size());
    const bool repeats = !jobs.empty() && jobs.back().bytes == job.bytes;
    const bool too_small = job.bytes == 0 && bytes > 0 && job.collective != Collective::barrier;
    if (!repeats && !too_small) jobs.push_back(job);
  }
  if (jobs.empty()) detail::refuse("no size up to -e gives each rank an element; raise -e");
  return jobs;
}

}  // namespace

void run_collective_bench(const Context& context, int argc, char** argv) {
  const std::optional options = parse_options(argc, argv, context);
  if (!options) return;
  const std::vector<Job> jobs = list_jobs(context, *options);
  try {
    Bench bench(context, *options, jobs.back());
    Report report(context, *options, bench.peer_version());
    // The others would wait in MPI's barrier, and not hear of a file that rank 0 cannot write.
    context.world().barrier();
    for (const Job& job : jobs) report.add(job, bench.measure(job));
    report.finish();
  } catch (const std::bad_alloc&) {
    detail::fail(ErrorCode::out_of_memory, "out of memory for the buffers; lower -e");
  }
}

}  // namespace meshard::bench
