#include "checkpoint/save.hpp"

#include "checkpoint/background_save.hpp"
#include "checkpoint/block_traffic.hpp"
#include "checkpoint/inventory.hpp"
#include "checkpoint/narrowing.hpp"
#include "checkpoint/owner_settings.hpp"
#include "checkpoint/replicas.hpp"
#include "checkpoint/stored_state.hpp"
#include "core/text.hpp"
#include "kernels/host/kernels.hpp"

namespace meshard {
namespace detail {
namespace {

namespace fs = std::filesystem;

void check_request(const Contents& contents, const fs::path& path, const SaveOptions& options) {
  contents.ranks().bootstrap().agree(
      "saving a checkpoint",
      fmt::format("the path {}\nfile_bytes {}\nblock_bytes {}\nreplicas {}\n{}{}", path.string(),
                  options.file_bytes, options.block_bytes, static_cast<int>(options.replicas),
                  describe_mappings(options.mappings), describe_narrowings(options.narrow)));
  if (path.empty()) refuse("the path is empty");
  if (options.block_bytes != 0 && !Manifest::is_block_size(options.block_bytes)) {
    refuse("block_bytes is {}, but must be a multiple of {} up to {}", options.block_bytes,
           Manifest::kLeastBlock, Manifest::kMostBlock);
  }
}

/// Collective. Two ranks that write into one block of the file system would contend for its lock.
std::uint64_t choose_block_bytes(const Contents& contents, const fs::path& path,
                                 const SaveOptions& options) {
  if (options.block_bytes != 0) return options.block_bytes;
  constexpr std::string_view kAsking = "asking for the file system's block size";
  std::uint64_t bytes = 0;
  contents.ranks().bootstrap().all_or_none(kAsking, [&] {
    if (contents.group.rank() == 0) bytes = default_block_bytes(file_system_block(path));
  });
  return contents.ranks().bootstrap().broadcast_number(kAsking, bytes, 0);
}

std::vector<LocalShard> local_shards_to_save(const StoredState& stored, FilePlan& plan) {
  std::vector<LocalShard> shards = stored.shards();
  for (std::size_t file = 0; file < plan.headers.size(); ++file) {
    std::string& header = plan.headers[file];
    shards.push_back({.array = stored.items().size() + file,
                      .box = {{0}, {std::ssize(header)}},
                      .memory = {header.data(), header.size(), DType::u8}});
  }
  return shards;
}

void add_users_files(const SaveOptions& options, const StoredState& stored, FilePlan& plan) {
  const auto model = stored.narrowed().find("model");
  for (const auto& [name, bytes] : options.files) {
    // Other tools could take it for a section's, in place of the real one.
    if (name.ends_with(".safetensors") || name.ends_with(".safetensors.index.json")) {
      refuse("\"{}\" ends in .safetensors or is such an index; add its tensors as a section", name);
    }
    // transformers loads a model in the dtype that its configuration names.
    const bool names_dtype = name == "config.json" && model != stored.narrowed().end();
    plan.add_small_file(name, names_dtype ? with_config_dtype(bytes, model->second) : bytes);
  }
}

/// It must finish the check before it lets the draft be committed.
using Writing =
    std::function<void(ReplicaCheck&, const IoPlan&, const std::shared_ptr<Draft>&, ProgressLine&)>;

/// All that the two kinds of save share.
void save_by(Contents& contents, const fs::path& path, const SaveOptions& options,
             const Chores& chores, const Writing& write) {
  Communicator& ranks = contents.ranks();
  const Traced range(ranks.environment().trace(), "save");
  ranks.finish_pending_operation();
  const bool leads = contents.group.rank() == 0;
  const Log& log = ranks.environment().log();
  std::shared_ptr<Draft> draft;
  try {
    // The state may stem from GPU calls on which the ranks disagree, also if it lies on the host.
    // The group then fails, and the next line throws.
    ranks.environment().drain_gpu();
    check_request(contents, path, options);
    contents.throw_deferred_error();
    const std::vector sections = all_sections(contents);
    Inventory inventory(contents, Inventory::Purpose::save);
    choose_replicas(contents.group, inventory, options.replicas);
    ReplicaCheck replicas(contents.group, inventory, options.replicas);
    const StoredState stored(contents.group, inventory, sections, options);
    const StoredSettings settings = gather_settings(contents);
    draft = std::make_shared<Draft>(Draft{
        FilePlan(stored.items(), choose_block_bytes(contents, path, options), options.file_bytes)});
    for (const std::string& section : sections) draft->plan.manifest.sections.try_emplace(section);
    for (const auto& [section, dtype] : stored.narrowed())
      draft->plan.manifest.sections[section].narrowed = name_of(dtype);
    const std::vector shards = local_shards_to_save(stored, draft->plan);
    const IoPlan io_plan(contents.group, draft->plan.blocks, draft->plan.arrays, shards,
                         IoPlan::Direction::to_blocks);
    ranks.bootstrap().all_or_none("making a checkpoint's folder", [&] {
      if (!leads) return;
      add_users_files(options, stored, draft->plan);
      draft->plan.add_settings(settings);
      if (chores.before) chores.before(log);
      if (chores.before_commit) draft->before_commit = std::bind_front(chores.before_commit, log);
      if (chores.after_commit) draft->after_commit = std::bind_front(chores.after_commit, log);
      draft->open(path, log);
    });
    draft->staging =
        ranks.bootstrap().broadcast("making a checkpoint's folder", draft->staging.string(), 0);
    ProgressLine progress(leads && options.show_progress ? terminal() : nullptr, "saving");
    write(replicas, io_plan, draft, progress);
  } catch (...) {
    const Error cause = current_error();
    if (draft) draft->discard();
    throw prefixed(fmt::format("the save to {} failed", path.string()), cause);
  }
}

/// Returns this rank's blocks, whose bytes are then in the state's snapshot.
std::vector<Block> take_snapshot(Contents& contents, const IoPlan& io_plan,
                                 ProgressLine& progress) {
  std::vector<Block> blocks;
  std::size_t bytes = 0;
  for (const IoPlan::Round& round : io_plan.rounds) {
    if (round.block) bytes += blocks.emplace_back(io_plan.blocks.block(*round.block)).bytes;
  }
  std::shared_ptr<Allocation>& snapshot = contents.snapshot;
  contents.ranks().bootstrap().all_or_none("allocating a snapshot", [&] {
    if (snapshot.use_count() == 1 && snapshot->view().count() >= bytes) return;
    snapshot.reset();
    // Extra state may grow a little.
    snapshot = contents.ranks().environment().host().allocate(bytes + io_plan.blocks.block_bytes(),
                                                              DType::u8);
  });
  std::size_t filled = 0;
  const auto step = [&](const Block& /*block*/, Segments segments) {
    for (const std::span<std::byte> segment : segments) {
      kernels::host::cast({segment.data(), segment.size(), DType::u8},
                          snapshot->view().slice(filled, segment.size()),
                          kernels::host::stores_for(bytes));
      filled += segment.size();
    }
  };
  move_blocks(io_plan, step, progress);
  return blocks;
}

}  // namespace

void save_now(Contents& contents, const fs::path& path, const SaveOptions& options,
              const Chores& chores) {
  const auto write = [&](ReplicaCheck& replicas, const IoPlan& io_plan,
                         const std::shared_ptr<Draft>& draft, ProgressLine& progress) {
    std::vector<std::uint64_t> results(draft->plan.result_count());
    BlockWriter writer(draft->staging);
    double own_bytes = 0;
    for (const IoPlan::Round& round : io_plan.rounds) {
      if (round.block) own_bytes += static_cast<double>(io_plan.blocks.block(*round.block).bytes);
    }
    // On a local file system, this fills the time in which another rank holds the file's lock.
    const auto hash_replicas = [&](std::size_t bytes) {
      replicas.advance(static_cast<double>(bytes) / own_bytes);
    };
    const auto step = [&](const Block& block, Segments segments) {
      draft->write(writer, block, segments, results, hash_replicas);
    };
    move_blocks(io_plan, step, progress);
    replicas.finish();
    contents.ranks().bootstrap().all_or_none("syncing a checkpoint", [&] { writer.finish(); });
    commit_together(contents.group, *draft, std::move(results));
  };
  save_by(contents, path, options, chores, write);
}

PendingSave save_later(Contents& contents, const fs::path& path, const SaveOptions& options,
                       const Chores& chores) {
  std::shared_ptr<BackgroundSave> pending;
  const auto write = [&](ReplicaCheck& replicas, const IoPlan& io_plan,
                         const std::shared_ptr<Draft>& draft, ProgressLine& progress) {
    replicas.finish();
    std::vector blocks = take_snapshot(contents, io_plan, progress);
    const Environment& environment = contents.ranks().environment();
    try {
      contents.ranks().bootstrap().all_or_none("starting a save", [&] {
        pending = std::make_shared<BackgroundSave>(
            contents.ranks(),
            BackgroundWriter::Job{path, draft, std::move(blocks), contents.snapshot, io_plan.owners,
                                  contents.group.rank(), contents.ranks().timeout(),
                                  environment.log()});
      });
    } catch (...) {
      if (pending) pending->cancel();
      throw;
    }
    contents.ranks().set_pending_operation(pending);
  };
  save_by(contents, path, options, chores, write);
  return Access::make<PendingSave>(pending);
}

}  // namespace detail

using detail::Access;

void save(const StateDict& state, const std::filesystem::path& path, const SaveOptions& options) {
  detail::save_now(Access::state(state), path, options, {});
}

PendingSave save_async(const StateDict& state, const std::filesystem::path& path,
                       const SaveOptions& options) {
  return detail::save_later(Access::state(state), path, options, {});
}

void PendingSave::wait() const {
  if (state_) state_->wait();
}

}  // namespace meshard
