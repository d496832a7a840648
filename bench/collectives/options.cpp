#include "options.hpp"

#include <CLI/CLI.hpp>
#include <map>

#include "../flags.hpp"
#include "core/fail.hpp"
#include "core/text.hpp"
#include "tools/flag_values.hpp"

namespace meshard::bench {
namespace {

using detail::parse_bytes;
using detail::parse_whole;
using detail::refuse;

std::vector<std::string> collective_names() {
  std::vector<std::string> names;
  for (const Collective each : public_collectives()) names.emplace_back(name_of(each));
  names.insert(names.end(), {"redistribute", "variants", "halo", "dot", "step", "checkpoint",
                             "gradients", "groups", "selftest"});
  return names;
}

/// Also as nccl-tests and MPI write them: alltoall, sendrecv, bcast.
Collective parse_collective(const std::string& text) {
  const auto squeezed = [](std::string name) {
    std::erase_if(name, [](char letter) { return letter == '_' || letter == '-'; });
    return name;
  };
  std::string wanted = squeezed(text);
  if (wanted == "sendrecv") wanted = "exchange";
  if (wanted == "bcast") wanted = "broadcast";
  if (wanted == "exscan") wanted = "exclusivescan";
  if (wanted == "recv") wanted = "send";
  for (const Collective each : public_collectives()) {
    if (squeezed(std::string(name_of(each))) == wanted) return each;
  }
  refuse("\"{}\" is not an operation; they are {}", text, detail::join(collective_names()));
}

DType parse_any_dtype(const std::string& text) {
  const std::map<std::string, DType> of_nccl_tests = {
      {"double", DType::f64},    {"float", DType::f32},      {"half", DType::f16},
      {"bfloat16", DType::bf16}, {"int8", DType::i8},        {"uint8", DType::u8},
      {"int32", DType::i32},     {"uint32", DType::u32},     {"int64", DType::i64},
      {"uint64", DType::u64},    {"f8e4m3", DType::f8_e4m3}, {"f8e5m2", DType::f8_e5m2}};
  const auto found = of_nccl_tests.find(text);
  return found != of_nccl_tests.end() ? found->second : parse_dtype(text);
}

Op parse_op(const std::string& text) {
  for (const Op op : {Op::sum, Op::avg, Op::prod, Op::min, Op::max}) {
    if (name_of(op) == text) return op;
  }
  refuse("-o is \"{}\", but must be sum, avg, prod, min or max", text);
}

void check_together(const Options& options, const Context& context) {
  if (options.min_bytes > options.max_bytes) {
    refuse("-b is {} bytes, which is more than the {} of -e", options.min_bytes, options.max_bytes);
  }
  detail::check_castable(options.dtype, options.out_dtype);
  if (is_pairwise(options.collective) && options.dtype != options.out_dtype) {
    refuse("{} does not cast, so it takes no --out-dtype", name_of(options.collective));
  }
  if (options.collective == Collective::send && context.size() == 1) {
    refuse("send needs two ranks or more; start it with mpirun");
  }
  if (options.host_time && !context.gpu()) refuse("--host-time needs --device cuda");
  const std::string peer = context.gpu() ? "nccl" : "mpi";
  if (!options.compare.empty() && options.compare != peer) {
    refuse("with --device {}, the peer for --compare is {}", name_of(context.device()), peer);
  }
}

}  // namespace

std::vector<Collective> public_collectives() {
  std::vector<Collective> all;
  for (int index = 0; index <= static_cast<int>(Collective::exchange); ++index) {
    const auto each = static_cast<Collective>(index);
    if (each != Collective::shared_gather && each != Collective::recv) all.push_back(each);
  }
  return all;
}

Device device_in(int argc, char** argv) {
  for (int index = 1; index < argc; ++index) {
    const std::string_view argument = argv[index];
    const bool apart = argument == "cuda" && argv[index - 1] == std::string_view("--device");
    if (apart || argument == "--device=cuda") return Device::cuda;
  }
  return Device::host;
}

std::optional<Options> parse_options(int argc, char** argv, const Context& context) {
  CLI::App app("Times one of meshard's operations over a range of sizes, and checks every result.",
               "meshard-bench");
  std::map<std::string, std::string> given;
  const auto flag = [&](const std::string& names, const std::string& kind, const std::string& start,
                        const std::string& help) {
    std::string& text = given[names.substr(0, names.find(','))] = start;
    return app.add_option(names, text, help + (start.empty() ? "" : " [" + start + "]"))
        ->type_name(kind)
        ->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  };
  flag("OP", "", "", detail::join(collective_names()))->required();
  flag("-b,--minbytes", "SIZE", "", "The first size: of the whole buffer, in the wider dtype [8]");
  flag("-e,--maxbytes", "SIZE", "", "The last size [32M, 64M for redistribute, or -b if more]");
  flag("-f,--stepfactor", "N", "2", "From one size to the next");
  flag("-n,--iters", "N", "20", "Timed calls for each size");
  flag("-w,--warmup_iters", "N", "6", "Calls before those");
  flag("-d,--datatype", "DTYPE", "f32", "Of the input, as meshard or nccl-tests names it");
  flag("-o,--op", "OP", "sum", "sum, avg, prod, min or max");
  flag("-r,--root", "RANK", "0", "Of broadcast, reduce, the gathers and the scatters");
  flag("-g,--ngpus", "N", "1", "GPUs for each rank, which must be 1");
  flag("--out-dtype", "DTYPE", "", "Of the output [as -d]");
  flag("--buffers", "", "user", "Ordinary memory, or Group::allocate's")
      ->check(CLI::IsMember({"user", "library"}));
  flag("--device", "", "host", "Where the buffers lie")->check(CLI::IsMember({"host", "cuda"}));
  flag("--compare", "", "", "Also time this library, in turn")
      ->check(CLI::IsMember({"mpi", "nccl"}));
  bool back_to_back = false;
  app.add_flag("--back-to-back", back_to_back,
               "Time -n calls in a row, as nccl-tests does, and not each after a barrier");
  bool host_time = false;
  app.add_flag("--host-time", host_time,
               "Like --back-to-back, but time only what the host takes to enqueue a GPU's calls");
  bool one_form = false;
  app.add_flag("--one-form", one_form,
               "Time only the form that --compare races: out of place, but a broadcast in place");
  flag("--json", "FILE", "", "Also write the results there");
  if (!parse_flags(app, argc, argv, context)) return std::nullopt;

  Options options;
  options.redistributes = given["OP"] == "redistribute";
  options.collective =
      options.redistributes ? Collective::all_to_all : parse_collective(given["OP"]);
  if (options.redistributes) options.max_bytes = std::size_t{64} << 20;
  if (app.count("-b") > 0) options.min_bytes = parse_bytes("-b", given["-b"]);
  options.max_bytes = app.count("-e") > 0 ? parse_bytes("-e", given["-e"])
                                          : std::max(options.min_bytes, options.max_bytes);
  options.factor = parse_whole("-f", given["-f"], 2, 8192);
  options.iterations = parse_whole("-n", given["-n"], 1);
  options.warm_ups = parse_whole("-w", given["-w"], 0);
  options.dtype = parse_any_dtype(given["-d"]);
  options.out_dtype = parse_any_dtype(given[app.count("--out-dtype") > 0 ? "--out-dtype" : "-d"]);
  options.op = parse_op(given["-o"]);
  options.root = parse_whole("-r", given["-r"], 0, context.size() - 1);
  parse_whole("-g", given["-g"], 1, 1);
  options.library_buffers = given["--buffers"] == "library";
  options.back_to_back = back_to_back || host_time;
  options.host_time = host_time;
  options.one_form = one_form;
  options.compare = given["--compare"];
  options.json = given["--json"];
  check_together(options, context);
  return options;
}

}  // namespace meshard::bench
