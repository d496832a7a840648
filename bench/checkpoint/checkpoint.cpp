// meshard-bench checkpoint: saves and loads, beside plain writes, reads and copies of as many
// bytes.

#include "checkpoint.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <cstdlib>
#include <numeric>

#include "../facts.hpp"
#include "../flags.hpp"
#include "checkpoint/files/disk.hpp"
#include "checkpoint/files/file.hpp"
#include "core/access.hpp"
#include "core/deadline.hpp"
#include "core/text.hpp"
#include "meshard/meshard.hpp"
#include "tools/flag_values.hpp"

namespace meshard::bench {
namespace {

namespace fs = std::filesystem;

struct CheckpointFlags {
  std::string folder = ".";
  std::string bytes = "1G";
  std::string tensors = "64";
  std::string split = "rows";
  std::string rounds = "5";
  std::string json;
};

std::optional<CheckpointFlags> parse_checkpoint_flags(int argc, char** argv,
                                                      const Context& context) {
  CheckpointFlags flags;
  CLI::App app("Times saves and loads, and checks what comes back.", "meshard-bench checkpoint");
  app.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  app.add_option("--dir", flags.folder, "Where it makes a folder of its own, and removes it [.]");
  app.add_option("--bytes", flags.bytes, "Of the whole state [1G]");
  app.add_option("--tensors", flags.tensors, "Equal matrices of f32 [64]");
  app.add_option("--split", flags.split,
                 "How the ranks divide each; with none, all hold it whole [rows]")
      ->check(CLI::IsMember({"rows", "columns", "none"}));
  app.add_option("-n,--iters", flags.rounds, "Rounds, in which all take turns [5]");
  app.add_option("--device", "Where the state lies [host]")->check(CLI::IsMember({"host", "cuda"}));
  app.add_option("--json", flags.json, "Also write the results to this file");
  return parse_flags(app, argc, argv, context) ? std::optional(flags) : std::nullopt;
}

class Matrices final : public Stateful {
 public:
  /// `parts` is the number of ranks, or 1 for replicas.
  Matrices(const Context& context, std::size_t bytes, int tensors, int parts, bool by_rows)
      : each_(std::max<std::size_t>(bytes / sizeof(float) / tensors / parts, 1)),
        memory_(context.allocate(each_ * tensors, DType::f32)),
        values_(context.allocate_pinned(each_ * tensors, DType::f32)),
        part_(context.rank() % parts),
        sharers_(context.size() / parts) {
    const auto columns = static_cast<std::int64_t>(std::gcd(each_, 1024));
    box_ = {{0, 0}, {static_cast<std::int64_t>(each_) / columns, columns}};
    shape_ = box_.shape;
    const std::size_t cut = by_rows ? 0 : 1;
    shape_[cut] *= parts;
    box_.offset[cut] = part_ * box_.shape[cut];
  }

  std::vector<StateEntry> state_entries() override {
    std::vector<StateEntry> entries;
    for (std::size_t first = 0; first < memory_.view().count(); first += each_) {
      entries.push_back({fmt::format("layers.{}.weight", entries.size()),
                         shape_,
                         {box_},
                         memory_.view().slice(first, each_)});
    }
    return entries;
  }

  /// Its bits differ with the place, the part and the version.
  void fill(int version) const {
    for (std::uint32_t word = first_word(version); std::uint32_t& each : words()) each = word++;
    cast(values_, memory_);
  }

  [[nodiscard]] std::uint64_t count_wrong(int version) const {
    cast(memory_, values_);
    std::uint64_t wrong = 0;
    for (std::uint32_t word = first_word(version); const std::uint32_t each : words()) {
      wrong += each != word++ ? 1 : 0;
    }
    return wrong;
  }

  /// This rank's share of the state's bytes, on the host.
  [[nodiscard]] std::span<std::byte> plain() const {
    return std::as_writable_bytes(words().first(words().size() / sharers_));
  }

  void copy_to_host() const {
    const View from = memory_.view().slice(0, plain().size() / sizeof(float));
    from.device() == Device::host ? void(std::memcpy(plain().data(), from.data(), from.bytes()))
                                  : cast(from, values_.view().slice(0, from.count()));
  }

 private:
  [[nodiscard]] std::span<std::uint32_t> words() const {
    return {static_cast<std::uint32_t*>(values_.view().data()), values_.view().count()};
  }
  [[nodiscard]] std::uint32_t first_word(int version) const {
    return static_cast<std::uint32_t>(detail::mix(detail::mix(part_, version), 0));
  }

  std::size_t each_;
  Buffer memory_;
  Buffer values_;
  int part_;
  int sharers_;  ///< The ranks that hold this part.
  Shape shape_;
  Box box_;
};

class CheckpointRounds {
 public:
  CheckpointRounds(const Context& context, Matrices& matrices, const fs::path& folder)
      : world_(context.world()),
        matrices_(matrices),
        state_(world_),
        saved_(folder / "checkpoint"),
        plain_(folder / fmt::format("plain-{}", context.rank())) {
    state_.add("model", matrices);
  }

  /// Each write follows the removal of as many bytes, and so finds the page cache alike.
  void run(int version) {
    const auto read_plainly = [&] {
      on_each([&] { detail::File(plain_).read(0, matrices_.plain()); });
    };
    matrices_.fill(version);
    time("write_ms", [&] { on_each([&] { write_plainly(); }); });
    time("read_ms", read_plainly);
    evict(plain_);
    time("cold_read_ms", read_plainly);
    clear();

    time("save_ms", [&] { save(state_, saved_); });
    load_and_check("load_ms", version);
    for (const std::string& name : detail::list_folder(saved_)) evict(saved_ / name);
    load_and_check("cold_load_ms", version);
    clear();

    time("memcpy_ms", [&] { matrices_.copy_to_host(); });
    PendingSave pending;
    time("async_stall_ms", [&] { pending = save_async(state_, saved_); });
    matrices_.fill(-1);
    pending.wait();
    load_and_check("load_ms", version);
    clear();
  }

  std::map<std::string, std::vector<double>> times;  ///< The slowest rank's.
  std::uint64_t wrong = 0;

 private:
  void on_each(const std::function<void()>& step) const {
    step();
    world_.barrier();
  }

  void time(const std::string& name, const std::function<void()>& work) {
    world_.barrier();
    const detail::Clock::time_point start = detail::Clock::now();
    work();
    double taken = 1000 * detail::Seconds(detail::Clock::now() - start).count();
    world_.all_reduce({&taken, 1}, {&taken, 1}, {.op = Op::max});
    times[name].push_back(taken);
  }

  void write_plainly() const {
    detail::OpenFile file(plain_, detail::OpenFile::Mode::create);
    file.write(0, matrices_.plain());
    file.sync_and_close();
  }

  void load_and_check(const std::string& name, int version) {
    matrices_.fill(-2);
    time(name, [&] { load(state_, saved_); });
    wrong += matrices_.count_wrong(version);
  }

  static void evict(const fs::path& file) {
    const int descriptor = open(file.c_str(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    posix_fadvise(descriptor, 0, 0, POSIX_FADV_DONTNEED);
    close(descriptor);
  }

  /// Synced, or the next write would pay for it.
  void clear() const {
    on_each([&] {
      detail::remove_entry(plain_);
      if (world_.rank() == 0) detail::remove_entry(saved_);
      detail::sync_folder(saved_.parent_path());
    });
  }

  Group world_;
  Matrices& matrices_;
  StateDict state_;
  fs::path saved_;
  fs::path plain_;
};

/// A folder of rank 0's making, for as long as this lives.
class OwnFolder {
 public:
  OwnFolder(const Context& context, const std::string& inside) : removes_(context.rank() == 0) {
    std::string name = fs::path(inside) / "meshard-bench-XXXXXX";
    if (removes_ && mkdtemp(name.data()) == nullptr) {
      detail::fail(ErrorCode::io, "cannot make a folder in {}: {}", inside,
                   detail::last_system_error());
    }
    const View letters(name.data(), name.size(), DType::u8);
    context.world().broadcast(letters, letters, 0);
    path = name;
  }
  OwnFolder(const OwnFolder&) = delete;
  OwnFolder& operator=(const OwnFolder&) = delete;

  ~OwnFolder() {
    std::error_code ignored;
    if (removes_) fs::remove_all(path, ignored);
  }

  fs::path path;

 private:
  bool removes_;
};

void print_checkpoint(const Json& report) {
  print_run(report);
  fmt::print(
      "# A time is the slowest rank's, and the median of the rounds.\n{:34}{:>10}{:>10}{:>8}\n", "",
      "ms", "plain, ms", "ratio");
  for (const auto& [label, own, plain] :
       {std::tuple{"save, beside write and fsync", "save_ms", "write_ms"},
        {"load from the page cache", "load_ms", "read_ms"},
        {"load from the disk", "cold_load_ms", "cold_read_ms"},
        {"asynchronous stall, beside memcpy", "async_stall_ms", "memcpy_ms"},
        {"the first such stall", "first_async_stall_ms", "memcpy_ms"}}) {
    const double time = report[own];
    const double peer = report[plain];
    fmt::print("{:34}{:10.1f}{:10.1f}{:8.2f}\n", label, time, peer, time / peer);
  }
  fmt::print("wrong elements: {}\n", report["wrong"].dump());
}

}  // namespace

void run_checkpoint_bench(const Context& context, int argc, char** argv) {
  const std::optional flags = parse_checkpoint_flags(argc, argv, context);
  if (!flags) return;
  const int count = detail::parse_whole("-n", flags->rounds, 1);
  const int tensors = detail::parse_whole("--tensors", flags->tensors, 1);
  Matrices matrices(context, detail::parse_bytes("--bytes", flags->bytes), tensors,
                    flags->split == "none" ? 1 : context.size(), flags->split == "rows");
  if (context.rank() == 0) check_writable(flags->json);
  const OwnFolder folder(context, flags->folder);
  CheckpointRounds rounds(context, matrices, folder.path);
  for (int round = 0; round < count; ++round) rounds.run(round);
  context.world().all_reduce({&rounds.wrong, 1}, {&rounds.wrong, 1});

  const std::size_t bytes = matrices.plain().size() * context.size();
  Json report = {{"operation", "checkpoint"},
                 {"bytes", bytes},
                 {"tensors", tensors},
                 {"split", flags->split},
                 {"device", name_of(context.device())},
                 {"iterations", count},
                 {"wrong", rounds.wrong},
                 {"first_async_stall_ms", rounds.times["async_stall_ms"][0]}};
  for (const auto& [name, times] : rounds.times) report[name] = median_of(times);
  report.update(describe_run(context));
  if (context.rank() == 0) {
    fmt::print("# A checkpoint of {} in {}, cut by {}\n", detail::describe_bytes(bytes),
               detail::counted(tensors, "tensor"), flags->split);
    print_checkpoint(report);
    write_json(report, flags->json);
  }
  if (rounds.wrong > 0) detail::fail(ErrorCode::mismatch, "{} elements were wrong", rounds.wrong);
}

}  // namespace meshard::bench
