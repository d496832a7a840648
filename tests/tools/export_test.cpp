// Runs `meshard export` as a user does, and follows its paths and offsets to the values.
// ci/vtk opens exports with VTK itself.

#include <cstring>
#include <numeric>
#include <regex>
#include <sstream>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

namespace fs = std::filesystem;

template <class T>
std::vector<T> counting_from(T first, std::size_t count) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

class ExportCommand : public testing::Test {
 protected:
  ExportCommand() { copy(test_data() / "series", series, fs::copy_options::recursive); }

  static Outcome run(const fs::path& path, const Arguments& flags = {}) {
    return execute(Arguments{TOOL, "export", path} + flags);
  }

  /// The XML from the first of the marks on, and within that from the next.
  [[nodiscard]] std::string after(std::initializer_list<std::string> marks) const {
    std::string text = read_file(output);
    for (const std::string& mark : marks) {
      EXPECT_TRUE(mentions(text, {mark}));
      text.erase(0, text.find(mark));
    }
    return text;
  }

  /// What the first binary DataItem after the marks describes.
  template <class T>
  [[nodiscard]] std::vector<T> values_after(std::initializer_list<std::string> marks) const {
    const std::string text = after(marks);
    std::smatch item;
    const std::regex binary(R"re(Precision="(\d)" Dimensions="([^"]*)" Seek="(\d+)">([^<]*)<)re");
    if (!std::regex_search(text, item, binary) || std::stoul(item[1]) != sizeof(T)) return {};
    std::size_t count = 1;
    std::istringstream sizes(item[2]);
    for (std::size_t size = 0; sizes >> size;) count *= size;
    const std::string bytes = read_file(output.parent_path() / item[4].str())
                                  .substr(std::stoul(item[3]), count * sizeof(T));
    std::vector<T> values(bytes.size() / sizeof(T));
    std::memcpy(values.data(), bytes.data(), values.size() * sizeof(T));
    return values;
  }

  Scratch folder;
  fs::path series = folder.path() / "run";
  fs::path output = folder.path() / "run.xmf2";
};

TEST_F(ExportCommand, DescribesTheFieldsOfOneStepWhereTheyLie) {
  output = series / "step-20.xmf2";
  const Outcome outcome =
      run(series / "step-20/", {"--vector", "wind", "--origin", "-1,2", "--spacing", "0.1,2,3"});
  EXPECT_TRUE(mentions(outcome.out, {"grid 4x3x2: u, wind\n", "grid 5x7x1: plane\n", "1 step;",
                                     "left out half: VTK's XDMF reader has no bf16",
                                     "left out id: rows need --points"}));
  EXPECT_EQ(values_after<double>({"Name=\"u\""}), counting_from(2000.0, 24));
  EXPECT_EQ(values_after<float>({R"("wind" AttributeType="Vector")"}), counting_from(2000.25F, 72));
  EXPECT_EQ(values_after<float>({"\"1 7 5\"", "Name=\"plane\""}), counting_from(2000.0F, 35));
  EXPECT_TRUE(mentions(after({"ORIGIN_DXDYDZ"}), {">0 2 -1<", ">3 2 0.1<"}));
}

TEST_F(ExportCommand, DescribesASeriesAndAddsNothingToIt) {
  const std::vector before = files_below(series);
  const Outcome outcome = run(series, {"--points", "state", "--columns", "1:4", "--time", "time"});
  EXPECT_TRUE(mentions(outcome.out, {"points state: state_0, state_4, state_5, id\n", "3 steps",
                                     "left out wind: it has over 3 dimensions"}));
  EXPECT_EQ(files_below(series), before);
  EXPECT_EQ(values_after<double>({"Temporal", "\"1.25\"", "Name=\"u\""}),
            counting_from(1000.0, 24));
  EXPECT_EQ(values_after<double>({"\"2.5\"", "Name=\"u\""}), counting_from(2000.0, 24));
  EXPECT_EQ(values_after<double>({"\"3.75\"", "\"XYZ\"", ">0 1 1 1 7 3<"}),
            counting_from(3000.5, 42));
  EXPECT_EQ(values_after<std::int64_t>({"\"3.75\"", "Name=\"id\""}),
            counting_from<std::int64_t>(3000, 7));
}

TEST_F(ExportCommand, ReplacesItsOwnFileAndPassesOverABrokenStep) {
  EXPECT_TRUE(mentions(run(series).out, {"3 steps"}));
  remove(series / "step-10/model.safetensors");
  EXPECT_TRUE(
      mentions(run(series, {"--only", "wind", "--components", "wind"}).out,
               {"left out step-10: cannot open", "grid 3x4x3: wind_0, wind_1\n", "2 steps"}));
  EXPECT_EQ(values_after<float>({"Value=\"30\"", "wind_1"}), counting_from(3036.25F, 36));
}

TEST_F(ExportCommand, WritesNeitherOverOtherFilesNorIntoACheckpoint) {
  folder.put("run.xmf2", "<Xdmf>mine</Xdmf>");
  create_directory_symlink(series / "step-10/particles", folder.path() / "link");
  const std::vector before = files_below(series);
  EXPECT_TRUE(ends_in_one_error(run(series), {"run.xmf2", "no earlier export"}));
  EXPECT_EQ(read_file(output), "<Xdmf>mine</Xdmf>");
  for (const fs::path& inside : {series / "step-30/a.xmf", folder.path() / "link/a.xmf"})
    EXPECT_TRUE(ends_in_one_error(run(series, {"-o", inside}), {"would lie in the checkpoint"}));
  EXPECT_TRUE(ends_in_one_error(run(series, {"-o", series / "step-40"}), {"must end in .xmf2"}));
  EXPECT_EQ(files_below(series), before);
}

TEST_F(ExportCommand, KeepsNamesAndPathsText) {
  const std::string weights =
      safetensors(R"({"<a>&\"\u0001":{"dtype":"U8","shape":[2],"data_offsets":[0,2]}})", "xy");
  EXPECT_EQ(run(folder.put("R&D <1>.safetensors", weights), {"-o", output}).status, 0);
  EXPECT_TRUE(mentions(read_file(output), {R"(Name="&lt;a&gt;&amp;&quot;\x01")",
                                           ">./R&amp;D &lt;1&gt;.safetensors<"}));
  EXPECT_TRUE(
      ends_in_one_error(run(folder.put("a\nb.safetensors", weights)), {"cannot hold the path"}));
}

TEST_F(ExportCommand, NamesWhatIsWrongWithItsFlags) {
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{"--vector", "wnd"}, "no tensor \"wnd\""},
      {{"--vector", "u"}, "[2, 3, 4], but --vector needs"},
      {{"--points", "id"}, "\"id\" is i64 [5], but --points needs"},
      {{"--points", "state", "--columns", "4:7"}, "ends at 7, but \"state\" has 6 columns"},
      {{"--points", "state", "--columns", "0:4"}, "must give 2 or 3 columns"},
      {{"--spacing", "1,0"}, "--spacing is \"1,0\""},
      {{"--origin", "1,2,3,4"}, "--origin is \"1,2,3,4\""},
      {{"--time", "u"}, "\"u\" of step 10 is not one finite"},
      {{"--only", "half"}, "nothing that XDMF can show"}};
  for (const auto& [flags, cause] : cases)
    EXPECT_TRUE(ends_in_one_error(run(series, flags), {cause}));
  rename(series / "step-10", series / "step-40");
  EXPECT_TRUE(ends_in_one_error(run(series, {"--time", "time"}), {"1.25 in step 40, after 3.75"}));
  EXPECT_FALSE(exists(output));
}

TEST(InspectCommand, ShowsANpyFile) {
  EXPECT_TRUE(mentions(execute({TOOL, "inspect", test_data() / "npy/big_endian.npy"}).out,
                       {"big_endian", "f32", "[3, 4, 5]", "240 B"}));
}

}  // namespace
}  // namespace meshard::test
