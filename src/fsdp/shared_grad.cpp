#include "fsdp/shared_grad.hpp"

#include <array>
#include <map>

#include "checkpoint/metadata_exchange.hpp"
#include "core/text.hpp"
#include "fsdp/stage_keys.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

/// What one rank keeps of the weight.
struct Keeper {
  int member = 0;  ///< Of the group.
  int holder = 0;  ///< Among that member's.
  std::int64_t stage = 0;
  std::string description;
  Box part;
  FlatRange piece;
  int copy = 0;  ///< Among the `copies` ranks of its mesh that keep the same piece.
  int copies = 1;
};

void describe_keeper(const Shards& shards, const Mesh& mesh, int param, ByteWriter& metadata) {
  const ModelSpec::Param& described = shards.spec.params()[param];
  int copy = 0;
  int copies = 1;
  for (const std::string& axis : Roles(shards.spec).copy_axes(param)) {
    copy = (copy * mesh.size(axis)) + mesh.coordinate(axis);
    copies *= mesh.size(axis);
  }
  const Plan::Piece piece = shards.piece(param);
  metadata.text(fmt::format("[{}] {} gradients in {}{}", join(described.shape),
                            described.trainable ? "with" : "and frozen, for",
                            name_of(described.policy.reduce),
                            shards.spec.offloads() ? ", offloaded" : ""));
  metadata.numbers(described.box.offset).numbers(described.box.shape);
  metadata.put(piece.part_offset).put(piece.count).number(copy).number(copies);
}

void read_keepers(std::string_view text, std::vector<Keeper>& keepers) {
  for (ByteReader metadata(text); !metadata.at_end();) {
    keepers.push_back({static_cast<int>(metadata.number()),
                       static_cast<int>(metadata.number()),
                       metadata.number(),
                       metadata.text(),
                       {metadata.numbers(), metadata.numbers()},
                       {metadata.number(), metadata.number()},
                       static_cast<int>(metadata.number()),
                       static_cast<int>(metadata.number())});
  }
}

/// A model that uses the weight in two of its units sums that gradient itself.
void refuse_lone_holder(const ModelSpec& spec, int param) {
  for (const ModelSpec::Unit& unit : spec.units()) {
    if (std::ranges::count(unit.tied, param) > 0) return;
  }
  refuse(
      "only one of the models that sum_shared_grad was given has \"{}\"; give the weight one name "
      "on all "
      "stages, and pass all of a rank's models to one call",
      spec.params()[param].name);
}

void check_alike(const Keeper& own, const Keeper& other, const std::string& name) {
  if (own.description != other.description) {
    fail(ErrorCode::mismatch, "\"{}\" is {} on one mesh, but {} on another", name, own.description,
         other.description);
  }
  if (own.part != other.part && element_count(intersection(own.part, other.part).shape) > 0) {
    fail(ErrorCode::mismatch,
         "one mesh splits \"{}\" into parts of [{}], but another into parts of [{}]; split a "
         "shared weight alike on all",
         name, join(own.part.shape), join(other.part.shape));
  }
}

/// What the receiver takes from the sender, as indices into their part. The copies of a piece
/// share the sending.
FlatRange run_between(const Keeper& sender, const Keeper& receiver) {
  if (sender.stage == receiver.stage || sender.part != receiver.part ||
      receiver.copy % sender.copies != sender.copy) {
    return {};
  }
  const std::int64_t begin = std::max(sender.piece.begin, receiver.piece.begin);
  const std::int64_t end = std::min(sender.piece.begin + sender.piece.count,
                                    receiver.piece.begin + receiver.piece.count);
  return {begin, std::max<std::int64_t>(end - begin, 0)};
}

void allocate_terms(SharedGrad::Holder& holder, std::size_t stages) {
  const Shards& shards = *holder.shards;
  const std::size_t count = shards.piece(holder.param).count;
  holder.received = shards.shard_device.allocate((stages - 1) * count,
                                                 shards.spec.params()[holder.param].policy.reduce);
  for (std::size_t other = 0; other + 1 < stages; ++other)
    holder.terms.push_back(holder.received->view().slice(other * count, count));
  holder.terms.emplace(holder.terms.begin() + static_cast<std::ptrdiff_t>(holder.own_term));
}

}  // namespace

SharedGrad::SharedGrad(std::span<const Member> models, Communicator& across,
                       const std::string& name)
    : across_(across) {
  constexpr std::string_view kPreparing = "preparing the sum of a shared gradient";
  across.environment().device().refuse_capture("the first sum_shared_grad, which allocates,");
  across.bootstrap().agree(kPreparing, name);
  const int self = across.members().self;
  ByteWriter metadata;
  StageKeys keys;
  for (std::size_t index = 0; index < models.size(); ++index) {
    const auto& [shards, mesh] = models[index];
    const std::deque<ModelSpec::Param>& params = shards->spec.params();
    const auto found = std::ranges::find(params, name, &ModelSpec::Param::name);
    if (found == params.end()) continue;
    metadata.number(self).put(holders_.size()).put(keys.next(*mesh));
    holders_.push_back({index, shards, static_cast<int>(found - params.begin())});
    describe_keeper(*shards, *mesh, holders_.back().param, metadata);
  }
  std::vector<Keeper> own;
  read_keepers(metadata.bytes, own);
  std::vector<Keeper> keepers;
  for (const auto& [member, text] : all_gather_distinct(across.handle(), metadata.bytes))
    read_keepers(text, keepers);
  if (keepers.empty())
    refuse("no model on {} has a parameter \"{}\"", across.members().describe(), name);
  std::map<std::int64_t, std::size_t> term_of_stage;
  for (const Keeper& keeper : keepers)
    term_of_stage.try_emplace(keeper.stage, term_of_stage.size());

  across.bootstrap().all_or_none(kPreparing, [&] {
    for (const Keeper& keeper : own) {
      Holder& holder = holders_[keeper.holder];
      if (term_of_stage.size() == 1) refuse_lone_holder(holder.shards->spec, holder.param);
      for (const Keeper& other : keepers) check_alike(keeper, other, name);
      holder.own_term = term_of_stage[keeper.stage];
      allocate_terms(holder, term_of_stage.size());
    }
  });

  // All ranks trade in the order of the distance round the group, and then of the two holders, so
  // none waits in a circle.
  std::map<std::array<int, 3>, Trade> ordered;
  const auto trade_between = [&](const Keeper& sender, const Keeper& receiver) -> Trade& {
    const int size = across.members().size();
    return ordered[{(receiver.member - sender.member + size) % size, sender.holder,
                    receiver.holder}];
  };
  for (const Keeper& keeper : own) {
    for (const Keeper& other : keepers) {
      if (const FlatRange run = run_between(keeper, other); run.count > 0) {
        Trade& trade = trade_between(keeper, other);
        trade.sender = keeper.holder;
        trade.offset = run.begin - keeper.piece.begin;
        trade.count = run.count;
        trade.to = other.member;
      }
      if (const FlatRange run = run_between(other, keeper); run.count > 0) {
        Trade& trade = trade_between(other, keeper);
        const View term = holders_[keeper.holder].terms[term_of_stage[other.stage]];
        trade.received = term.slice(run.begin - keeper.piece.begin, run.count);
        trade.from = other.member;
      }
    }
  }
  for (const auto& [order, trade] : ordered) trades_.push_back(trade);
}

void SharedGrad::carry_out(const Trade& trade, Caller caller) const {
  const Holder& sender = holders_[trade.sender];
  const View sent = trade.to != kNobody ? sender.grad().slice(trade.offset, trade.count)
                                        : trade.received.slice(0, 0);
  if (trade.to == across_.members().self) {
    sender.shards->shard_kernels.cast(sender.shards->shard_stream, sent, trade.received);
    return;
  }
  across_.submit({.collective = Collective::exchange,
                  .input = sent,
                  .output = trade.from != kNobody ? trade.received : sent.slice(0, 0),
                  .to = trade.to,
                  .from = trade.from},
                 {.subject = "a shared gradient", .caller = caller}, &sender.shards->shard_stream);
}

void SharedGrad::run(Caller caller) const {
  for (const Trade& trade : trades_) carry_out(trade, caller);
  for (const Holder& holder : holders_) {
    const View own = holder.grad();
    if (own.count() == 0) continue;
    const Shards& shards = *holder.shards;
    const auto term = [&](std::size_t index) {
      return index == holder.own_term ? own : holder.terms[index];
    };
    for (std::size_t index = 1; index < holder.terms.size(); ++index)
      shards.shard_kernels.add(shards.shard_stream, term(index), term(0));
    if (holder.own_term != 0) shards.shard_kernels.cast(shards.shard_stream, term(0), own);
  }
}

}  // namespace meshard::detail
