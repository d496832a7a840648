#include "checkpoints.hpp"

#include <unistd.h>

#include <cstring>
#include <iterator>
#include <map>

#include "bad_input.hpp"
#include "input_file.hpp"

namespace gpt2 {
namespace {

namespace fs = std::filesystem;

constexpr const char* kFlagsFile = "trainer-flags.txt";

const meshard::LoadOptions kLenient = {.strict = false};

/// Reads a saved run's flags and config from a checkpoint's extra state, which has a checksum.
/// The checkpoint's text files say the same, but people and other tools may have edited them.
class SavedRunReader {
 public:
  explicit SavedRunReader(const meshard::Group& ranks) : state_(ranks) {
    for (const auto& [name, text] : {std::pair{"flags", &flags_}, {"config", &config_}}) {
      state_.add_extra("trainer", name,
                       {.get = [] { return meshard::Bytes(); },
                        .set =
                            [text](const meshard::Bytes& bytes) {
                              text->assign(reinterpret_cast<const char*>(bytes.data()),
                                           bytes.size());
                            }});
    }
  }
  SavedRunReader(const SavedRunReader&) = delete;
  SavedRunReader& operator=(const SavedRunReader&) = delete;
  ~SavedRunReader() = default;

  SavedRun read(const fs::path& checkpoint) {
    meshard::load(state_, checkpoint, kLenient);
    return run_in(checkpoint);
  }

  std::optional<SavedRun> read_newest(const meshard::Series& series) {
    const std::optional step = series.resume(state_, kLenient);
    return step ? std::optional(run_in(series.path_of(*step))) : std::nullopt;
  }

 private:
  /// Call it after loading `checkpoint`. One from meshard 1.0 has only the text files.
  [[nodiscard]] SavedRun run_in(const fs::path& checkpoint) const {
    const fs::path folder = meshard::checkpoint_folder(checkpoint);
    if (!config_.empty()) return {folder, flags_, parse_config(config_, folder.string())};
    SavedRun run = {folder, {}, read_config(folder)};
    std::ifstream file = open_input(folder / kFlagsFile);
    std::getline(file, run.flags);
    return run;
  }

  std::string flags_;
  std::string config_;
  meshard::StateDict state_;
};

meshard::ExtraState constant_text(const std::string& text) {
  const std::span bytes = std::as_bytes(std::span(text));
  return {.get = [kept = meshard::Bytes(bytes.begin(), bytes.end())] { return kept; },
          .set = [](const meshard::Bytes& /*saved*/) {}};
}

/// Only a run in f16 has a loss scale, and a run may change its dtype. meshard 1.0 saved no
/// SavedRunReader.
bool is_optional(const std::string& name) {
  return name.starts_with("loss_scaler.") || name.starts_with("flags.") ||
         name.starts_with("config.");
}

bool is_checkpoint(const fs::path& path) {
  return fs::exists(meshard::checkpoint_folder(path) / "meshard.json");
}

bool lies_in(const std::optional<fs::path>& path, const fs::path& folder) {
  std::error_code ignored;
  return path &&
         (fs::equivalent(*path, folder, ignored) || fs::equivalent(*path / "..", folder, ignored));
}

/// The highest N of any entry step-N, complete or not, or else -1.
long last_step_in(const fs::path& folder) {
  long last = -1;
  std::error_code ignored;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, ignored)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("step-") && name.find('.') == std::string::npos)
      last = std::max(last, std::strtol(&name[5], nullptr, 10));
  }
  return last;
}

/// What transformers needs beside the model to generate text.
std::map<std::string, std::string> read_tokenizer_files(const fs::path& folder) {
  std::map<std::string, std::string> files;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt",
                           "special_tokens_map.json", "added_tokens.json", "chat_template.jinja",
                           "generation_config.json"}) {
    if (!fs::exists(folder / name)) continue;
    std::ifstream file = open_input(folder / name);
    files[name].assign(std::istreambuf_iterator(file), {});
  }
  return files;
}

/// Now, and not after hours of training.
void check_can_save(const fs::path& folder, const Options& options) {
  std::error_code error;
  fs::create_directories(folder, error);
  if (error || access(folder.c_str(), W_OK) != 0) {
    bad_input("--save {}: {}", folder.string(), error ? error.message() : std::strerror(errno));
  }
  if (fs::exists(folder / "config.json")) {
    bad_input("--save {} holds a model; give a folder for step-N folders", folder.string());
  }
  // A forgotten --resume would replace the steps of the run that it was to continue.
  const long last = last_step_in(folder);
  if (last >= 0 && !lies_in(options.resume, folder)) {
    bad_input("--save {} holds step-{} of an earlier run; go on with --resume, or save elsewhere",
              folder.string(), last);
  }
}

}  // namespace

std::optional<SavedRun> find_saved_run(const Options& options, const meshard::Group& ranks) {
  if (!options.resume) return std::nullopt;
  if (is_checkpoint(*options.resume)) return read_saved_run(*options.resume, ranks);
  if (std::optional run = SavedRunReader(ranks).read_newest(meshard::Series(*options.resume)))
    return run;
  // A job that is always started with both flags has nothing to resume at first.
  if (options.save &&
      fs::weakly_canonical(*options.save / "") == fs::weakly_canonical(*options.resume / "")) {
    return std::nullopt;
  }
  bad_input(
      "--resume {} is no checkpoint, and holds no step-N; for a model alone, use "
      "--weights",
      options.resume->string());
}

SavedRun read_saved_run(const fs::path& checkpoint, const meshard::Group& ranks) {
  return SavedRunReader(ranks).read(checkpoint);
}

// A state dict names what to save. The names owe nothing to the mesh, so any other can load it.
Checkpoints::Checkpoints(const Options& options, const Config& config, BatchShape shape,
                         const std::optional<fs::path>& origin, const Parts& parts,
                         const meshard::Group& ranks)
    : options_(options), tokens_(parts.tokens), state_(ranks) {
  state_.add("model", parts.model);
  parts.optimizers.add_to(state_);
  state_.add_value("trainer", "step", step_);
  if (parts.scaler != nullptr) state_.add("trainer", *parts.scaler);
  state_.add_extra("trainer", "data",
                   {.get = [this] { return tokens_.place(); },
                    .set = [this](const meshard::Bytes& place) { place_in_data_ = place; }});
  state_.add_extra("trainer", "flags", constant_text(flags_to_save(options, shape)));
  state_.add_extra("trainer", "config", constant_text(config_text(config)));
  if (!options.save) return;
  if (ranks.rank() == 0) check_can_save(*options.save, options);
  series_.emplace(*options.save, meshard::SeriesOptions{.keep = options.keep});
  save_options_.files = {{"config.json", config_text(config)},
                         {kFlagsFile, flags_to_save(options, shape) + "\n"}};
  if (origin && ranks.rank() == 0) save_options_.files.merge(read_tokenizer_files(*origin));
}

std::pair<fs::path, int> Checkpoints::resume() {
  meshard::LoadReport report;
  fs::path checkpoint = options_.resume.value_or(fs::path());
  if (is_checkpoint(checkpoint)) {
    report = meshard::load(state_, checkpoint, kLenient);
  } else {
    const meshard::Series series(checkpoint);
    checkpoint = series.path_of(series.resume(state_, kLenient, &report).value_or(0));
  }
  for (const auto* names : {&report.missing, &report.unexpected}) {
    for (const std::string& name : *names) {
      if (is_optional(name)) continue;
      bad_input("{} is no checkpoint of this trainer, --optimizer and config.json: it {} {}",
                checkpoint.string(), names == &report.missing ? "lacks" : "has the unexpected",
                name);
    }
  }
  tokens_.go_to(place_in_data_);
  if (options_.save && lies_in(checkpoint, *options_.save)) resumed_step_ = step_;
  return {meshard::checkpoint_folder(checkpoint), step_};
}

void Checkpoints::after_step(int step, bool is_last) {
  step_ = step;
  // The next save waits for this one, and throws if it has failed.
  if (series_ && options_.save_every > 0 && step % options_.save_every == 0 && !is_last) {
    series_->save_async(state_, step, save_options_);
  }
}

std::optional<fs::path> Checkpoints::finish() {
  if (!series_) return std::nullopt;
  // A save would set later steps aside, though nothing has been trained.
  if (step_ != resumed_step_) series_->save(state_, step_, save_options_);
  return series_->path_of(step_);
}

}  // namespace gpt2
