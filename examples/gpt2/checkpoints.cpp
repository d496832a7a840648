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

std::optional<fs::path> find_checkpoint(const Options& options, const meshard::Group& ranks) {
  if (!options.resume) return std::nullopt;
  if (is_checkpoint(*options.resume)) return meshard::checkpoint_folder(*options.resume);
  const meshard::Series series(*options.resume);
  if (const std::optional step = series.newest(ranks)) {
    return meshard::checkpoint_folder(series.path_of(*step));
  }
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

std::string read_saved_flags(const fs::path& checkpoint) {
  std::string flags;
  std::ifstream file = open_input(checkpoint / kFlagsFile);
  std::getline(file, flags);
  return flags;
}

// A state dict names what to save. The names owe nothing to the mesh, so any other can load it.
Checkpoints::Checkpoints(const Options& options, const Config& config, BatchShape shape,
                         const std::optional<fs::path>& origin, const Parts& parts,
                         const meshard::Group& ranks)
    : options_(options), tokens_(parts.tokens), state_(ranks) {
  state_.add("model", parts.model);
  state_.add("optimizer", parts.optimizer);
  state_.add_value("trainer", "step", step_);
  if (parts.scaler != nullptr) state_.add("trainer", *parts.scaler);
  state_.add_extra("trainer", "data",
                   {.get = [this] { return tokens_.place(); },
                    .set = [this](const meshard::Bytes& place) { place_in_data_ = place; }});
  if (!options.save) return;
  if (ranks.rank() == 0) check_can_save(*options.save, options);
  series_.emplace(*options.save, meshard::SeriesOptions{.keep = options.keep});
  save_options_.files = {{"config.json", config_text(config)},
                         {kFlagsFile, flags_to_save(options, shape) + "\n"}};
  if (origin && ranks.rank() == 0) save_options_.files.merge(read_tokenizer_files(*origin));
}

std::pair<fs::path, int> Checkpoints::resume() {
  // Only a run in f16 has a loss scale, and a run may change its dtype.
  const meshard::LoadOptions lenient = {.strict = false};
  meshard::LoadReport report;
  fs::path checkpoint = options_.resume.value_or(fs::path());
  if (is_checkpoint(checkpoint)) {
    report = meshard::load(state_, checkpoint, lenient);
  } else {
    const meshard::Series series(checkpoint);
    checkpoint = series.path_of(series.resume(state_, lenient, &report).value_or(0));
  }
  for (const auto* names : {&report.missing, &report.unexpected}) {
    for (const std::string& name : *names) {
      if (name.starts_with("loss_scaler.")) continue;
      bad_input("{} is no checkpoint of this trainer and config.json: it {} {}",
                checkpoint.string(), names == &report.missing ? "lacks" : "has the unexpected",
                name);
    }
  }
  tokens_.go_to(place_in_data_);
  return {checkpoint, step_};
}

void Checkpoints::after_step(int step) {
  step_ = step;
  // The next save waits for this one, and throws if it has failed.
  if (series_ && options_.save_every > 0 && step % options_.save_every == 0 &&
      step < options_.steps) {
    series_->save_async(state_, step, save_options_);
  }
}

std::optional<fs::path> Checkpoints::finish() {
  if (!series_) return std::nullopt;
  series_->save(state_, step_, save_options_);
  return series_->path_of(step_);
}

}  // namespace gpt2
