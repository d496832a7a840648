#include "fsdp/shared_grad.hpp"

#include <map>

#include "checkpoint/notes.hpp"
#include "core/text.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

/// What one rank keeps of the weight.
struct Keeper {
  int member = 0;  ///< Of the group.
  int mesh = 0;    ///< Its first rank.
  std::string description;
  Box part;
  FlatRange piece;
  int copy = 0;  ///< Among the `copies` ranks of its mesh that keep the same piece.
  int copies = 1;
};

std::string describe_keeper(const Shards& shards, const Mesh& mesh, int param, int member) {
  const Blueprint::Param& described = shards.blueprint.params()[param];
  int copy = 0;
  int copies = 1;
  for (const std::string& axis : Roles(shards.blueprint).copy_axes(param)) {
    copy = (copy * mesh.size(axis)) + mesh.coordinate(axis);
    copies *= mesh.size(axis);
  }
  const Plan::Piece piece = shards.piece(param);
  ByteWriter note;
  note.number(member).number(mesh.ranks()[0]);
  note.text(fmt::format("[{}] with gradients in {}", join(described.shape),
                        name_of(described.policy.reduce)));
  note.numbers(described.box.offset).numbers(described.box.shape);
  note.put(piece.part_offset).put(piece.count).number(copy).number(copies);
  return note.bytes;
}

Keeper read_keeper(std::string_view text) {
  ByteReader note(text);
  return {static_cast<int>(note.number()),
          static_cast<int>(note.number()),
          note.text(),
          {note.numbers(), note.numbers()},
          {note.number(), note.number()},
          static_cast<int>(note.number()),
          static_cast<int>(note.number())};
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
  if (sender.mesh == receiver.mesh || sender.part != receiver.part ||
      receiver.copy % sender.copies != sender.copy) {
    return {};
  }
  const std::int64_t begin = std::max(sender.piece.begin, receiver.piece.begin);
  const std::int64_t end = std::min(sender.piece.begin + sender.piece.count,
                                    receiver.piece.begin + receiver.piece.count);
  return {begin, std::max<std::int64_t>(end - begin, 0)};
}

}  // namespace

SharedGrad::SharedGrad(Shards& shards, const Mesh& mesh, GroupState& across,
                       const std::string& name)
    : shards_(shards), across_(across) {
  constexpr std::string_view kPreparing = "preparing the sum of a shared gradient";
  across.setup().agree(kPreparing, name);
  const std::deque<Blueprint::Param>& params = shards.blueprint.params();
  const auto found = std::ranges::find(params, name, &Blueprint::Param::name);
  if (found != params.end()) param_ = static_cast<int>(found - params.begin());

  const int self = across.members().self;
  const std::string note = param_ ? describe_keeper(shards, mesh, *param_, self) : "";
  std::vector<Keeper> keepers;
  std::map<int, View> term_of_mesh;
  for (const auto& [member, text] : gather_distinct(across.runtime().handle(across), note)) {
    term_of_mesh.try_emplace(keepers.emplace_back(read_keeper(text)).mesh);
  }
  if (keepers.empty())
    refuse("no model on {} has a parameter \"{}\"", across.members().describe(), name);

  const Keeper own = param_ ? read_keeper(note) : Keeper();
  const View grad = param_ ? shards.grad(*param_) : View();
  across.setup().all_or_none(kPreparing, [&] {
    if (!param_) return;
    for (const Keeper& other : keepers) check_alike(own, other, name);
    if (!found->trainable) refuse("\"{}\" is frozen, and has no gradient to sum", name);
    received_ = shards.device.allocate((term_of_mesh.size() - 1) * grad.count(), grad.dtype());
  });
  if (grad.count() == 0) return;

  std::size_t taken = 0;
  for (auto& [first_rank, term] : term_of_mesh) {
    term = first_rank == own.mesh ? grad
                                  : received_->view().slice(grad.count() * taken++, grad.count());
    terms_.push_back(term);
  }
  // All ranks trade in the order of the distance round the group, so none waits in a circle.
  std::map<int, Trade> by_distance;
  const int size = across.members().size();
  for (const Keeper& other : keepers) {
    if (const FlatRange run = run_between(own, other); run.count > 0) {
      Trade& trade = by_distance[(other.member - self + size) % size];
      trade.sent = grad.slice(run.begin - own.piece.begin, run.count);
      trade.to = other.member;
    }
    if (const FlatRange run = run_between(other, own); run.count > 0) {
      Trade& trade = by_distance[(self - other.member + size) % size];
      trade.received = term_of_mesh[other.mesh].slice(run.begin - own.piece.begin, run.count);
      trade.from = other.member;
    }
  }
  for (auto& [distance, trade] : by_distance) {
    if (trade.to == kNobody) trade.sent = grad.slice(0, 0);
    if (trade.from == kNobody) trade.received = grad.slice(0, 0);
    trades_.push_back(trade);
  }
}

void SharedGrad::run() const {
  DeviceStream& compute = shards_.compute;
  for (const Trade& trade : trades_) {
    across_.submit({.collective = Collective::exchange,
                    .input = trade.sent,
                    .output = trade.received,
                    .to = trade.to,
                    .from = trade.from,
                    .subject = "a shared gradient",
                    .caller = shards_.caller},
                   &compute);
  }
  if (terms_.empty() || !param_) return;
  for (const View term : std::span(terms_).subspan(1))
    shards_.kernels.add(compute, term, terms_[0]);
  const View own = shards_.grad(*param_);
  if (own.data() != terms_[0].data()) shards_.kernels.cast(compute, terms_[0], own);
}

}  // namespace meshard::detail
