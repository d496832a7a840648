// Loading the .npy files that NumPy has written into tests/data, and damaged ones.

#include <numeric>
#include <random>

#include "checkpoint/helpers.hpp"

namespace meshard::test {
namespace {

std::filesystem::path npy_sample(const std::string& name) {
  return test_data() / "npy" / (name + ".npy");
}

std::string npy_file(const std::string& header, const std::string& data = {}) {
  const auto length = static_cast<std::uint32_t>(header.size());
  return std::string("\x93NUMPY\x02\x00", 8) +
         std::string(reinterpret_cast<const char*>(&length), sizeof(length)) + header + data;
}

std::string npy_header(const std::string& descr, const std::string& shape) {
  return "{'descr': '" + descr + "', 'fortran_order': False, 'shape': " + shape + ", }\n";
}

std::vector<double> indices_up_to(std::size_t count) {
  std::vector<double> values(count);
  std::iota(values.begin(), values.end(), 0);
  return values;
}

class Npy : public WithContext {
 protected:
  static std::vector<double> values_of(const DistTensor& tensor) {
    std::vector<double> whole(element_count(tensor.shape()));
    tensor.all_gather(whole);
    return whole;
  }

  std::filesystem::path put(const std::string& bytes) {
    folder.change([&](Scratch& own) { own.put("array.npy", bytes); });
    return folder / "array.npy";
  }

  template <class T>
  [[nodiscard]] std::vector<T> rows_in(const std::filesystem::path& path,
                                       const Shape& row_shape = {}) const {
    std::vector<T> values(6);
    StateDict alone(world.split(rank, 0));
    alone.add_rows("any", "values", values, row_shape);
    load(alone, path);
    return values;
  }

  SharedFolder folder;
  Mesh mesh{context, {{"dp", kRest}}};
};

TEST_F(Npy, LoadsInEveryVersionOrderAndByteOrder) {
  for (const char* name :
       {"version1", "version2", "version3", "fortran", "big_endian", "fortran_big_endian"}) {
    for (const std::string split : {"dp,-,-", "-,dp,-", "-,-,dp"}) {
      const DType dtype = split == "-,dp,-" ? DType::f32 : DType::f64;
      const DistTensor cube(mesh, {3, 4, 5}, dtype, parse_split(split));
      StateDict state(world);
      state.add("fields", "cube", cube);
      load(state, npy_sample(name));
      EXPECT_EQ(values_of(cube), indices_up_to(60)) << name << " " << split;
    }
    EXPECT_EQ(rows_in<float>(npy_sample(name), {4, 5})[23], 23) << name;
  }
}

TEST_F(Npy, AFortranOrderFileOfManyStretchesLoads) {
  constexpr std::int64_t kRows = 1201;
  constexpr std::int64_t kColumns = 401;
  std::vector<double> stored(kRows * kColumns);
  for (std::int64_t at = 0; at < std::ssize(stored); ++at)
    stored[(at % kColumns * kRows) + (at / kColumns)] = static_cast<double>(at);
  const DistTensor field(mesh, {kRows, kColumns}, DType::f64, {{"dp"}, {}});
  StateDict state(world);
  state.add("fields", "u", field);
  load(state, put(npy_file(R"({"shape":(1201L,401L),"fortran_order":True,"descr":"<f8"})",
                           {reinterpret_cast<const char*>(stored.data()), stored.size() * 8})));
  EXPECT_TRUE(values_of(field) == indices_up_to(stored.size()));
}

TEST_F(Npy, HoldsScalarsFlagsIntegersAndComplexNumbers) {
  std::int64_t scalar = 0;
  StateDict one(world);
  one.add_value("run", "seed", scalar);
  load(one, npy_sample("scalar"));
  EXPECT_EQ(scalar, -1234567890123);
  std::array flags = {false, true, false};
  StateDict three(world);
  three.add_values("run", "mask", flags);
  load(three, npy_sample("flags"));
  EXPECT_EQ(flags, (std::array{true, false, true}));
  using Complex = std::complex<float>;
  EXPECT_EQ(rows_in<Complex>(npy_sample("complex")), (std::vector<Complex>{{1, 2}, {-3, 0.5}}));
  EXPECT_EQ(rows_in<double>(npy_sample("empty"), {3}), std::vector<double>());
  EXPECT_EQ(rows_in<std::uint16_t>(put(npy_file(npy_header(">u2", "(2,)"), "\1\2\3\4"))),
            (std::vector<std::uint16_t>{0x102, 0x304}));
}

TEST_F(Npy, AmongSeveralTensorsTheFilesNameOrAFilterChooses) {
  const DistTensor named(mesh, {3, 4, 5}, DType::f64, {{"dp"}, {}, {}});
  const DistTensor other(mesh, {3, 4, 5}, DType::f64, {{"dp"}, {}, {}});
  StateDict state(world);
  state.add("fields", "fortran", named);
  state.add("fields", "other", other);
  EXPECT_TRUE(fails(ErrorCode::bad_file, {"lacks fortran, other", "unexpected version1"},
                    [&] { load(state, npy_sample("version1")); }));
  EXPECT_EQ(load(state, npy_sample("fortran"), {.strict = false}).missing, Names{"other"});
  EXPECT_EQ(values_of(named), indices_up_to(60));
  EXPECT_EQ(values_of(other), std::vector<double>(60));
  load(state, npy_sample("fortran"),
       {.filter = [](std::string_view name) { return name == "other"; }});
  EXPECT_EQ(values_of(other), indices_up_to(60));
}

TEST_F(Npy, WhatCannotBeLoadedIsCalledWhatItIs) {
  const std::string good = read_file(npy_sample("version1"));
  const std::vector<std::pair<std::string, std::string>> cases = {
      {read_file(npy_sample("structured")), "structured dtype"},
      {read_file(npy_sample("text")), "the dtype '<U2'"},
      {npy_file(npy_header("|O", "(1,)")), "Python objects"},
      {npy_file(npy_header("=f8", "(0,)")), "byte order"},
      {"PK\x03\x04" + std::string(26, ' ') + "arr_0.npy", ".npz file; unzip it"},
      {good.substr(128), "numpy.save, not tofile"},
      {good.substr(0, 9), "cut short"},
      {good.substr(0, 100), "its header alone takes 128"},
      {good.substr(0, 607), "it has 607 bytes, but its header describes 608"},
      {good + good, "one array to each file"},
      {"\x93NUMPY\x04" + good.substr(7), "version 4.0"},
      {npy_file("").substr(0, 8) + "\xFF\xFF\xFF\xFF", "4294967295 bytes, over the limit"},
      {npy_file(npy_header("<f8", "(-1,)")), "expected a size"},
      {npy_file(npy_header("<f8", "(3 4)")), "expected a comma"},
      {npy_file(npy_header("<f8", "(4294967296, 4294967296)")), "too many elements"},
      {npy_file("{'descr': '<f8', 'shape': ()}"), "no 'fortran_order'"},
      {npy_file("{'shape': (), 'shape': ()}"), "'shape' twice"}};
  for (const auto& [bytes, cause] : cases) {
    const std::filesystem::path path = put(bytes);
    EXPECT_TRUE(fails(ErrorCode::bad_file, {"array.npy", cause},
                      [&] { static_cast<void>(rows_in<double>(path)); }));
  }
}

TEST_F(Npy, AChangedHeaderIsRefusedOrStillFitsTheFile) {
  const std::string good = read_file(npy_sample("fortran"));
  std::mt19937_64 random(test_seed() + rank);
  Scratch own;
  for (int trial = 0; trial < 300; ++trial) {
    std::string bytes = good;
    bytes[random() % 72] = trial % 2 == 0 ? good[random() % 72] : static_cast<char>(random());
    try {
      const TensorInfo info = list_tensors(own.put("changed.npy", bytes)).at(0);
      EXPECT_EQ(element_count(info.shape) * size_of(info.dtype.value_or(DType::u8)), 480U);
    } catch (const Error& error) {
      EXPECT_EQ(error.code(), ErrorCode::bad_file);
      EXPECT_TRUE(mentions(error.what(), {"changed.npy"}));
    }
  }
}

}  // namespace
}  // namespace meshard::test
