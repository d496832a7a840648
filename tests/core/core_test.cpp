#include <gtest/gtest.h>

#include <array>
#include <cstdlib>
#include <memory>

#include "core/rank_set.hpp"
#include "core/settings.hpp"
#include "core/text.hpp"
#include "meshard/cast.hpp"
#include "meshard/shape.hpp"
#include "support/errors.hpp"
#include "support/variable.hpp"

namespace meshard::test {
namespace {

static_assert(std::is_convertible_v<std::vector<float>&, View>);
static_assert(std::is_convertible_v<std::span<BFloat16>, View>);
static_assert(std::is_convertible_v<const std::vector<double>&, ConstView>);
static_assert(std::is_convertible_v<View, ConstView>);
static_assert(!std::is_convertible_v<ConstView, View>);
static_assert(!std::is_convertible_v<const std::vector<float>&, View>);
static_assert(!std::is_convertible_v<std::vector<float>, ConstView>, "a temporary would dangle");
static_assert(kDTypeOf<std::uint16_t> == DType::u16 && kDTypeOf<short> == DType::i16);
static_assert(kDTypeOf<const bool> == DType::boolean && kDTypeOf<long long> == DType::i64);
static_assert(kDTypeOf<std::complex<float>> == DType::c64 && kDTypeOf<unsigned> == DType::u32);
static_assert(kDTypeOf<std::complex<double>> == DType::c128 && kDTypeOf<signed char> == DType::i8);
static_assert(kDTypeOf<Float8E4M3> == DType::f8_e4m3 && kDTypeOf<Float8E5M2> == DType::f8_e5m2);

TEST(View, KnowsItsElements) {
  std::vector<std::int64_t> values = {1, 2, 3, 4, 5};
  const View view = values;
  EXPECT_EQ(view.dtype(), DType::i64);
  EXPECT_EQ(view.bytes(), 40U);
  EXPECT_EQ(view.slice(3, 2).as<std::int64_t>()[1], 5);
  EXPECT_EQ(view.slice(5, 0).count(), 0U);
  EXPECT_TRUE(refused({"i64", "read as f64"}, [&] { std::ignore = view.as<double>(); }));
  EXPECT_TRUE(refused({"3 elements from 3", "of 5"}, [&] { std::ignore = view.slice(3, 3); }));
  EXPECT_TRUE(refused({"passes the end"}, [&] { std::ignore = view.slice(2, SIZE_MAX); }));
}

TEST(DType, NamesReadBack) {
  for (int index = 0; index <= static_cast<int>(DType::f8_e5m2); ++index) {
    const auto dtype = static_cast<DType>(index);
    EXPECT_EQ(parse_dtype(name_of(dtype)), dtype);
    const std::string_view name = dtype == DType::boolean ? "8" : name_of(dtype);
    EXPECT_TRUE(name.substr(0, name.find('_')).ends_with(std::to_string(8 * size_of(dtype))));
  }
  EXPECT_TRUE(refused({"\"half\"", "f16, bf16"}, [] { std::ignore = parse_dtype("half"); }));
}

TEST(Shape, CountsOrRefuses) {
  EXPECT_EQ(element_count({}), 1);
  EXPECT_EQ(element_count({3, 0, 5}), 0);
  EXPECT_EQ(element_count({1 << 20, 1 << 20}), std::int64_t{1} << 40);
  EXPECT_TRUE(refused({"[3, -1]", "negative"}, [] { std::ignore = element_count({3, -1}); }));
  EXPECT_TRUE(
      refused({"too many"}, [] { std::ignore = element_count({0, 1LL << 40, 1LL << 40}); }));
}

TEST(Cast, RefusesBadArguments) {
  std::vector<float> floats(8);
  std::vector<int> integers(8);
  const View view = floats;
  EXPECT_TRUE(refused({"holds 8", "output 4"}, [&] { cast(view, view.slice(0, 4)); }));
  EXPECT_TRUE(refused({"overlap"}, [&] { cast(view.slice(0, 4), view.slice(3, 4)); }));
  EXPECT_TRUE(refused({"overlap"}, [&] { cast(view, View(floats.data(), 8, DType::f16)); }));
  EXPECT_TRUE(refused({"f32 cannot be cast to i32"}, [&] { cast(floats, integers); }));
  EXPECT_TRUE(refused({"null"}, [&] { cast(ConstView(nullptr, 8, DType::f32), view); }));
}

TEST(Text, FoldsRanksAndScalesBytes) {
  EXPECT_EQ(detail::describe_ranks({3}), "rank 3");
  EXPECT_EQ(detail::describe_ranks({7, 1, 0, 2, 5, 8}), "ranks 0-2, 5, 7-8");
  EXPECT_EQ(detail::describe_bytes(1023), "1023 B");
  EXPECT_EQ(detail::describe_bytes(std::size_t{3} << 19), "1.5 MiB");
  EXPECT_EQ(detail::describe_bytes(SIZE_MAX), "16.0 EiB");
}

ContextOptions settings_with(const char* name, const char* value) {
  const Variable variable(name, value);
  return detail::resolve_settings({.timeout = std::chrono::seconds(7)});
}

TEST(Settings, TheEnvironmentOverridesOptions) {
  EXPECT_EQ(settings_with("MESHARD_TIMEOUT", "0.5").timeout.count(), 0.5);
  EXPECT_EQ(settings_with("MESHARD_TIMEOUT", "").timeout.count(), 7);
  EXPECT_EQ(settings_with("MESHARD_PROGRESS", "caller").progress, ProgressMode::caller);
  EXPECT_EQ(settings_with("MESHARD_LOG", "debug").log, LogLevel::debug);
  EXPECT_EQ(settings_with("MESHARD_CHUNK_BYTES", "4096").chunk_bytes, 4096U);
  EXPECT_FALSE(settings_with("MESHARD_SINGLE_COPY", "off").single_copy);
  EXPECT_EQ(settings_with("MESHARD_GPU", "3").gpu, 3);
  EXPECT_EQ(settings_with("MESHARD_GPU_STAGING_BYTES", "4096").gpu_staging_bytes, 4096U);
  EXPECT_EQ(settings_with("MESHARD_GPU_WINDOWS", "on").gpu_windows, true);
  EXPECT_EQ(settings_with("MESHARD_GPU_WINDOWS", "0").gpu_windows, false);
  EXPECT_EQ(settings_with("MESHARD_GPU_WINDOWS", "auto").gpu_windows, std::nullopt);
  EXPECT_EQ(settings_with("MESHARD_GPU_TIMING", "auto").gpu_timing, std::nullopt);
  EXPECT_EQ(settings_with("MESHARD_GPU_TIMING", "off").gpu_timing, false);
  EXPECT_TRUE(settings_with("MESHARD_GPU_PEERS", "on").gpu_peers);
  EXPECT_EQ(settings_with("MESHARD_SHM_BYTES", "0").shm_bytes, 0U);
  EXPECT_EQ(settings_with("MESHARD_PRETEND_NODES", "0, 0,1").pretend_nodes, (std::vector{0, 0, 1}));
  EXPECT_EQ(settings_with("MESHARD_PRETEND_TOPOLOGY", "2,4,2,8").pretend_topology,
            (std::vector{2, 4, 2, 8}));
  EXPECT_EQ(settings_with("MESHARD_NETWORK", "tcp").network, Network::tcp);
  EXPECT_EQ(settings_with("MESHARD_ALGORITHMS", "bruck").algorithms, "bruck");
}

TEST(Settings, BadValuesAreNamed) {
  const std::vector<std::array<const char*, 3>> cases = {
      {"MESHARD_TIMEOUT", "10s", "a number of seconds"},
      {"MESHARD_TIMEOUT", "0", "above 0"},
      {"MESHARD_TIMEOUT", "nan", "above 0"},
      {"MESHARD_PROGRESS", "on", "auto, thread"},
      {"MESHARD_CHUNK_BYTES", "8", "from 64"},
      {"MESHARD_GPU", "cuda:0", "the number of a GPU"},
      {"MESHARD_GPU_STAGING_BYTES", "999999999999", "at most"},
      {"MESHARD_GPU_WINDOWS", "yes", "off, on, 0, 1, auto"},
      {"MESHARD_CHECK", "yes", "off, on"},
      {"MESHARD_TRACE_EVENTS", "0", "from 1"},
      {"MESHARD_SHM_BYTES", "-1", "bytes"},
      {"MESHARD_NETWORK", "infiniband", "auto, fast, tcp"},
      {"MESHARD_PRETEND_TOPOLOGY", "2,8", "packages, domains, caches and cores"},
      {"MESHARD_PRETEND_TOPOLOGY", "2,0,2,8", "1 to 1024 cores"},
      {"MESHARD_PRETEND_TOPOLOGY", "999,999,999,999", "1 to 1024 cores"},
      {"MESHARD_PRETEND_NODES", "0,,1", "integers"}};
  for (const auto& entry : cases) {
    EXPECT_TRUE(
        refused({entry[0], entry[1], entry[2]}, [&] { settings_with(entry[0], entry[1]); }));
  }
}

TEST(Settings, MisspeltNamesAreRefusedAndStrangeOnesListed) {
  for (const char* name : {"MESHARD_TIMOUT", "MESHARD_TIME_OUT", "meshard_timeout"}) {
    EXPECT_TRUE(
        refused({name, "did you mean MESHARD_TIMEOUT?"}, [&] { settings_with(name, "5"); }));
  }
  const Variable strange("MESHARD_TURBO", "1");
  const Variable of_a_module("MESHARD_ROOT", "/opt");
  EXPECT_EQ(detail::unknown_variables(), std::vector<std::string>{"MESHARD_TURBO"});
}

}  // namespace
}  // namespace meshard::test
