#pragma once

#include <cstring>
#include <fstream>
#include <optional>

#include "checkpoint/files/file.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"
#include "support/reference.hpp"

namespace meshard::test {

/// State that an application describes itself.
class Entries final : public Stateful {
 public:
  explicit Entries(std::vector<StateEntry> entries) : entries_(std::move(entries)) {}
  std::vector<StateEntry> state_entries() override { return entries_; }
  void before_load() override { on_load(); }

  std::function<void()> on_load = [] {};

 private:
  std::vector<StateEntry> entries_;
};

/// The root's text.
inline std::string shared_text(std::string text, int root = 0) {
  int length = static_cast<int>(text.size());
  MPI_Bcast(&length, 1, MPI_INT, root, MPI_COMM_WORLD);
  text.resize(length);
  MPI_Bcast(text.data(), length, MPI_CHAR, root, MPI_COMM_WORLD);
  return text;
}

/// What rank 0 writes to stderr, which must be all that any rank does.
inline std::string log_of(const std::function<void()>& action) {
  testing::internal::CaptureStderr();
  EXPECT_NO_THROW(action());
  const std::string own = testing::internal::GetCapturedStderr();
  EXPECT_TRUE(world_rank() == 0 || own.empty()) << own;
  return shared_text(own);
}

/// One scratch folder for all ranks.
class SharedFolder {
 public:
  SharedFolder() : path_(shared_text(own_.path())) {}
  SharedFolder(const SharedFolder&) = delete;
  SharedFolder& operator=(const SharedFolder&) = delete;
  ~SharedFolder() { MPI_Barrier(MPI_COMM_WORLD); }

  std::filesystem::path operator/(const std::string& name) const { return path_ / name; }

  /// Collective, and done on one rank.
  void change(const std::function<void(Scratch&)>& action) {
    MPI_Barrier(MPI_COMM_WORLD);
    if (world_rank() == 0) action(own_);
    MPI_Barrier(MPI_COMM_WORLD);
  }

  /// Collective, so that no rank changes the folder under another.
  [[nodiscard]] std::vector<std::string> list(const std::string& inner = {}) const {
    MPI_Barrier(MPI_COMM_WORLD);
    std::vector names = detail::list_folder(path_ / inner);
    MPI_Barrier(MPI_COMM_WORLD);
    return names;
  }

 private:
  Scratch own_;
  std::filesystem::path path_;
};

using Names = std::vector<std::string>;

inline Bytes bytes_of(std::string_view text) {
  const std::span bytes = std::as_bytes(std::span(text));
  return {bytes.begin(), bytes.end()};
}

inline ExtraState extra_in(Bytes& bytes, bool per_rank = false) {
  return {[&bytes] { return bytes; }, [&bytes](const Bytes& saved) { bytes = saved; }, per_rank};
}

/// A state of one sharded vector, all of whose elements have one value.
class Versioned {
 public:
  explicit Versioned(const Context& context, std::int64_t length = 100)
      : tensor(Mesh(context, {{"dp", kRest}}), {length}, DType::f32, {{"dp"}}),
        state(context.world()) {
    state.add("model", "v", tensor);
  }

  void set(double version) const {
    tensor.fill([&](Index /*at*/) { return version; });
  }

  [[nodiscard]] const StateDict& at(double version) const {
    set(version);
    return state;
  }

  /// NaN unless all elements agree.
  [[nodiscard]] double value() const {
    std::vector<double> whole(tensor.shape()[0]);
    tensor.all_gather(whole);
    return whole == std::vector(whole.size(), whole[0]) ? whole[0] : std::nan("");
  }

  [[nodiscard]] double load_from(const std::filesystem::path& path) const {
    load(at(-1), path);
    return value();
  }

  DistTensor tensor;
  StateDict state;
};

}  // namespace meshard::test
