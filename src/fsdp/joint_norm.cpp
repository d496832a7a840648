#include "fsdp/joint_norm.hpp"

#include <map>
#include <set>

#include "checkpoint/metadata_exchange.hpp"
#include "core/text.hpp"

namespace meshard::detail {
namespace {

using NameAndShape = std::pair<std::string, Shape>;

struct Holders {
  std::set<std::uint64_t> stages;
  std::int32_t id = 0;
  int row = JointNorm::kNotShared;
};

std::map<NameAndShape, Holders> gather_holders(Communicator& group,
                                               std::span<const JointNorm::Member> models) {
  ByteWriter own;
  for (const auto& [spec, stage] : models) {
    for (const ModelSpec::Param& param : spec->params())
      own.text(param.name).numbers(param.shape).put(stage);
  }
  std::map<NameAndShape, Holders> holders;
  for (const auto& [rank, text] : all_gather_distinct(group.handle(), own.bytes)) {
    for (ByteReader metadata(text); !metadata.at_end();) {
      Holders& of_name = holders[{metadata.text(), metadata.numbers()}];
      of_name.stages.insert(metadata.number());
    }
  }
  return holders;
}

}  // namespace

JointNorm::JointNorm(Communicator& group, std::span<const Member> models) {
  // An offloaded model's norm is summed on the host, and another's on the GPU.
  group.bootstrap().agree("a gradient norm of several models or stages",
                          models[0].spec->offloads() ? "offload is on" : "offload is off");
  std::map<NameAndShape, Holders> holders = gather_holders(group, models);
  std::vector<std::string> all_names;
  std::string description;
  int rows = 0;
  for (auto& [name_and_shape, of_name] : holders) {
    all_names.push_back(name_and_shape.first);
    description += fmt::format("{} {} {}\n", name_and_shape.first, join(name_and_shape.second),
                               join(of_name.stages));
    of_name.id = static_cast<std::int32_t>(all_names.size());
    if (of_name.stages.size() == 1) continue;
    of_name.row = rows++;
    row_width = std::max(row_width, of_name.stages.size());
  }
  id = static_cast<std::int64_t>(fingerprint(description) >> 1) | 1;
  names = std::make_shared<const std::vector<std::string>>(std::move(all_names));

  for (const auto& [spec, stage] : models) {
    std::vector<Param>& of_model = params.emplace_back();
    for (const ModelSpec::Param& param : spec->params()) {
      const Holders& of_name = holders.at({param.name, param.shape});
      Param& placed = of_model.emplace_back(Param{.id = of_name.id});
      if (of_name.row == kNotShared) continue;
      const auto column = std::distance(of_name.stages.begin(), of_name.stages.find(stage));
      placed.sum = static_cast<int>(1 + (of_name.row * row_width) + column);
    }
  }
  group.bootstrap().all_or_none("allocating for a norm of several models", [&] {
    AnyDevice& device =
        models[0].spec->offloads() ? group.environment().host() : group.environment().device();
    sums = device.allocate(1 + (rows * row_width), DType::f64);
    culprit = device.allocate(1, DType::i32);
  });
}

}  // namespace meshard::detail
