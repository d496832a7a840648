// Runs `meshard layout` as a user does.

#include <fstream>
#include <nlohmann/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/process.hpp"

namespace meshard::test {
namespace {

using Json = nlohmann::json;

Outcome layout(const std::string& mesh, const std::string& shape, const Arguments& more = {}) {
  return execute(Arguments{TOOL, "layout", "--mesh", mesh, "--shape", shape} + more);
}

/// Its entries, each as `text_of` gives it, between separators.
std::string listed(const Json& list, const std::string& separator, const auto& text_of) {
  std::string text;
  for (const Json& entry : list)
    text += (&entry == &list.front() ? "" : separator) + text_of(entry);
  return text;
}

TEST(LayoutCommand, ItsJsonMatchesDTensor) {
  std::ifstream file(test_data() / "dtensor_layouts.jsonl");
  int cases = 0;
  for (std::string line; std::getline(file, line); ++cases) {
    const Json expected = Json::parse(line);
    const auto name = [](const Json& axis) { return axis.get<std::string>(); };
    const Outcome outcome =
        layout(listed(expected["mesh"], ",",
                      [&](const Json& axis) { return name(axis[0]) + "=" + axis[1].dump(); }),
               listed(expected["shape"], ",", [](const Json& size) { return size.dump(); }),
               {"--json", "--split", listed(expected["split"], ",", [&](const Json& axes) {
                  return axes.empty() ? "-" : listed(axes, "+", name);
                })});
    ASSERT_EQ(outcome.status, 0) << line << outcome.err;
    EXPECT_EQ(Json::parse(outcome.out), Json({{"ranks", expected["ranks"]}})) << line;
  }
  EXPECT_EQ(cases, 204);
}

TEST(LayoutCommand, DrawsWhoHoldsWhat) {
  EXPECT_EQ(
      layout("dp=3,tp=2", "8", {"--split", "tp+dp"}).out,
      R"(The split [tp+dp] of the shape [8], on the mesh dp=3,tp=2. Storage is padded to 2 elements.

   0:2   2:4   4:6   6:8
 +-----+-----+-----+-----+
 |  0  |  2  |  1  |  3  |
 +-----+-----+-----+-----+

rank  dp  tp  shape  holds
0     0   0   [2]    [0:2]
1     0   1   [2]    [4:6]
2     1   0   [2]    [2:4]
3     1   1   [2]    [6:8]
4     2   0   [0]    nothing
5     2   1   [0]    nothing
)");
  EXPECT_TRUE(mentions(layout("a=2,b=2,c=2", "3,4,5", {"--split", "-,a:1,b"}).out,
                       {"Dimension 1 runs down, and 2 across", "1:4 | 4-5 | 6-7 |"}));
  EXPECT_TRUE(mentions(layout("a=3", "").out, {"| 0-2 |"}));
  EXPECT_TRUE(mentions(layout("a=3", "0,2", {"--split", "-,a"}).out, {"no elements"}));
  EXPECT_TRUE(mentions(layout("a=128,b=128", "99999,7", {"--split", "a+b,-", "--to", "b,a"}).out,
                       {"too many pieces", "16320 more"}));
}

TEST(LayoutCommand, ShowsWhatAMoveCosts) {
  const Arguments move = {"--split", "dp+tp", "--to", "tp+dp"};
  EXPECT_TRUE(mentions(layout("dp=3,tp=2", "8", move).out,
                       {"1     0   1   [1]    [2:3]  [4:6]      1      2         2-3",
                        "an exchange along dp+tp, in which ranks receive 5 elements"}));
  const Json json = Json::parse(layout("dp=3,tp=2", "8", move + Arguments{"--json"}).out);
  EXPECT_EQ(json["move"], "exchange");
  EXPECT_EQ(json["ranks"][4],
            Json::parse(R"({"shape": [1], "offset": [6], "sends": 1, "receives": 0,
                                              "to": {"shape": [0], "offset": null}})"));
  EXPECT_TRUE(
      mentions(layout("a=2", "8", {"--split", "a", "--to", "-"}).out, {"an all_gather along a"}));
  EXPECT_TRUE(mentions(layout("a=2", "8", {"--to", "a"}).out, {"The move is local"}));
}

TEST(LayoutCommand, NamesWhatIsWrong) {
  EXPECT_TRUE(ends_in_one_error(layout("dp=2", "8,8", {"--split", "dp,dp"}), {"\"dp\" twice"}));
  EXPECT_TRUE(ends_in_one_error(layout("dp=2", "8", {"--to", "tp"}), {"unknown axis \"tp\""}));
  EXPECT_TRUE(ends_in_one_error(layout("dp=2", "8", {"--split", "dp,-"}),
                                {"for 2 dimensions", "[8] has 1"}));
  EXPECT_TRUE(ends_in_one_error(layout("dp=2", "4294967296,4294967296"),
                                {"4294967296", "too many elements"}));
  EXPECT_TRUE(ends_in_one_error(layout("dp=2", "99999999999999999999"), {"overflows"}));
  EXPECT_TRUE(ends_in_one_error(layout("dp=2", "8x4"), {"\"8x4\"", "\"8,4\""}));
  EXPECT_TRUE(ends_in_one_error(layout("dp", "8"), {"\"dp\" needs a size"}));
  EXPECT_TRUE(ends_in_one_error(layout("dp=0", "8"), {"has size 0"}));
  EXPECT_TRUE(ends_in_one_error(layout("a=65536,b=65536", "8"), {"too many ranks"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "layout"}), {"--mesh is required"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL, "draw"}), {"draw", "--help"}));
  EXPECT_TRUE(ends_in_one_error(execute({TOOL}), {"name a command"}));
}

}  // namespace
}  // namespace meshard::test
