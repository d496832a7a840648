#include "checkpoint/block_traffic.hpp"

#include <algorithm>
#include <exception>

#include "core/access.hpp"
#include "kernels/host/kernels.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

using Span = std::span<std::byte>;

/// Longer pieces are worth a system call or a message of their own, which saves their copy.
constexpr std::size_t kLongPiece = std::size_t{32} * 1024;

/// Between two meetings of all ranks, at which they hear of errors. So no wait lasts longer than
/// the disk takes for these, however long the whole does.
constexpr std::size_t kRoundsApart = 32;

std::size_t bytes_in_shards(const IoPlan& io_plan) {
  std::size_t bytes = 0;
  for (const IoPlan::Round& round : io_plan.rounds) {
    for (const auto* pieces : {&round.of_block, &round.for_others}) {
      for (const IoPlan::Piece& piece : *pieces)
        bytes += piece.shard != nullptr ? io_plan.bytes_of(piece) : 0;
    }
  }
  return bytes;
}

class BlockTraffic {
 public:
  BlockTraffic(const IoPlan& io_plan, const BlockStep& step)
      : io_plan_(io_plan),
        step_(step),
        writes_(io_plan.direction == IoPlan::Direction::to_blocks),
        copier_(Access::state(io_plan.group).environment()),
        filled_bytes_(writes_ ? 0 : bytes_in_shards(io_plan)) {}

  void run(bool moves, ProgressLine& progress) {
    std::uint64_t all = 0;
    for (const IoPlan::Round& round : io_plan_.rounds) all += round.all_bytes;
    std::uint64_t done = 0;
    for (std::size_t number = 0; number < io_plan_.rounds.size(); ++number) {
      const IoPlan::Round& round = io_plan_.rounds[number];
      if (round.block) grow(block_, io_plan_.blocks.block(*round.block).bytes);
      if (moves && writes_) swap_pieces(round);
      attempt([&] { take_block(round, moves); });
      if (moves && !writes_) swap_pieces(round);
      done += round.all_bytes;
      if ((number + 1) % kRoundsApart != 0 && done < all) continue;
      Access::state(io_plan_.group).bootstrap().all_or_none("moving a checkpoint's data", [&] {
        if (failure_) std::rethrow_exception(failure_);
      });
      progress.show(done, all);
    }
  }

 private:
  using Piece = IoPlan::Piece;

  struct Message {
    int peer = kNobody;
    std::vector<const Piece*> pieces{};
    std::size_t bytes = 0;
  };

  /// By how far round the ring of ranks they go.
  using Messages = std::map<int, std::vector<Message>>;

  static Span grow(std::vector<std::byte>& buffer, std::size_t bytes) {
    if (buffer.size() < bytes) buffer.resize(bytes);
    return Span(buffer).first(bytes);
  }

  /// After a failure the messages go on, since the peers wait for them.
  template <class Work>
  void attempt(const Work& work) {
    try {
      if (!failure_) work();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }

  [[nodiscard]] View typed(const Piece& piece, Span bytes) const {
    const DType dtype = io_plan_.arrays[piece.array].dtype;
    return {bytes.data(), elements_in(bytes.size(), dtype), dtype};
  }

  // Both are empty unless the piece's bytes lie there just as they do in a message.

  [[nodiscard]] Span in_block(const Piece& piece) {
    const auto [begin, end] = io_plan_.span_of(piece);
    return end - begin == io_plan_.bytes_of(piece) ? Span(block_).subspan(begin, end - begin)
                                                   : Span();
  }

  [[nodiscard]] Span in_shard(const Piece& piece) const {
    if (!piece.shard->is_plain(io_plan_.arrays[piece.array].dtype)) return {};
    const View memory = piece.shard->memory.slice(piece.first, piece.count);
    return {static_cast<std::byte*>(memory.data()), memory.bytes()};
  }

  // Both move in the direction of the whole.

  void copy_at_shard(const Piece& piece, Span packed) {
    if (const Span held = in_shard(piece); !held.empty() && !writes_) {
      kernels::host::cast(typed(piece, packed), typed(piece, held),
                          kernels::host::stores_for(filled_bytes_));
      return;
    }
    writes_ ? copier_.read(*piece.shard, piece.first, typed(piece, packed))
            : copier_.write(*piece.shard, piece.first, typed(piece, packed));
  }

  void copy_at_block(const Piece& piece, Span packed,
                     kernels::host::Stores stores = kernels::host::Stores::cached) {
    const std::vector dense = strides_of(piece.box.shape);
    const std::vector whole = strides_of(io_plan_.arrays[piece.array].shape);
    const kernels::Placing message = {-piece.first, dense};
    const kernels::Placing block = {io_plan_.start_of(piece), whole};
    auto copy =
        kernels::BoxCopy::of(piece.box.shape, writes_ ? message : block, writes_ ? block : message);
    copy.begin = piece.first;
    copy.count = piece.count;
    kernels::host::copy_box(typed(piece, writes_ ? packed : block_),
                            typed(piece, writes_ ? block_ : packed), copy, stores);
  }

  void copy_own(const Piece& piece) {
    if (const Span run = in_block(piece); !run.empty()) {
      copy_at_shard(piece, run);
    } else if (const Span held = in_shard(piece); !held.empty()) {
      copy_at_block(piece, held, kernels::host::stores_for(filled_bytes_));
    } else {
      const Span packed = grow(outgoing_, io_plan_.bytes_of(piece));
      writes_ ? copy_at_shard(piece, packed) : copy_at_block(piece, packed);
      writes_ ? copy_at_block(piece, packed) : copy_at_shard(piece, packed);
    }
  }

  /// Lists the block's segments, and returns this rank's pieces that must pass through its buffer.
  /// The others are long runs that no other piece reaches into, and stay where they are held.
  std::vector<const Piece*> lay_out(std::span<const Piece> pieces, std::size_t bytes) {
    std::vector<std::pair<std::pair<std::size_t, std::size_t>, const Piece*>> order;
    for (const Piece& piece : pieces) order.emplace_back(io_plan_.span_of(piece), &piece);
    std::ranges::sort(order);
    std::vector<const Piece*> buffered;
    segments_.clear();
    std::size_t listed = 0;
    std::size_t reached = 0;
    for (std::size_t index = 0; index < order.size(); ++index) {
      const auto [begin, end] = order[index].first;
      const Piece& piece = *order[index].second;
      const bool is_alone =
          begin >= reached && (index + 1 == order.size() || order[index + 1].first.first >= end);
      reached = std::max(reached, end);
      if (piece.shard == nullptr) continue;
      if (!is_alone || end - begin < std::min(kLongPiece, bytes) ||
          in_shard(piece).size() != end - begin) {
        buffered.push_back(&piece);
        continue;
      }
      segments_.push_back(Span(block_).subspan(listed, begin - listed));
      segments_.push_back(in_shard(piece));
      listed = end;
    }
    segments_.push_back(Span(block_).subspan(listed, bytes - listed));
    return buffered;
  }

  void take_block(const IoPlan::Round& round, bool moves) {
    if (!round.block) return;
    const Block block = io_plan_.blocks.block(*round.block);
    const std::vector buffered =
        lay_out(moves ? round.of_block : std::span<const Piece>(), block.bytes);
    if (!writes_) step_(block, segments_);
    for (const Piece* piece : buffered) copy_own(*piece);
    if (writes_) step_(block, segments_);
  }

  /// Both ends cut the pieces into the same messages.
  [[nodiscard]] Messages messages_of(const std::vector<Piece>& pieces, bool sends) const {
    const int self = io_plan_.group.rank();
    const int size = io_plan_.group.size();
    Messages all;
    for (const Piece& piece : pieces) {
      if (piece.peer == self) continue;
      auto& list = all[((sends ? piece.peer - self : self - piece.peer) + size) % size];
      const std::size_t bytes = io_plan_.bytes_of(piece);
      const bool joins = !list.empty() && bytes < kLongPiece &&
                         io_plan_.bytes_of(*list.back().pieces[0]) < kLongPiece &&
                         list.back().bytes < io_plan_.blocks.block_bytes();
      Message& message = joins ? list.back() : list.emplace_back(Message{.peer = piece.peer});
      message.pieces.push_back(&piece);
      message.bytes += bytes;
    }
    return all;
  }

  /// A message of one piece may need no buffer.
  [[nodiscard]] Span in_place(const Message& message) {
    if (message.pieces.size() != 1) return {};
    const Piece& piece = *message.pieces[0];
    return piece.shard != nullptr ? in_shard(piece) : in_block(piece);
  }

  void copy_pieces(const Message& message, Span packed) {
    attempt([&] {
      for (const Piece* piece : message.pieces) {
        const Span bytes = packed.first(io_plan_.bytes_of(*piece));
        piece->shard != nullptr ? copy_at_shard(*piece, bytes) : copy_at_block(*piece, bytes);
        packed = packed.subspan(bytes.size());
      }
    });
  }

  void exchange(const Message& out, const Message& in) {
    Span input = in_place(out);
    if (input.empty()) copy_pieces(out, input = grow(outgoing_, out.bytes));
    const Span direct = in_place(in);
    const Span output = direct.empty() ? grow(incoming_, in.bytes) : direct;
    Access::state(io_plan_.group)
        .submit({.collective = Collective::exchange,
                 .input = {input.data(), input.size(), DType::u8},
                 .output = {output.data(), output.size(), DType::u8},
                 .to = out.peer,
                 .from = in.peer,
                 .hints = {.whole_output_bytes = direct.empty() ? 0 : filled_bytes_}},
                {}, nullptr);
    if (direct.empty()) copy_pieces(in, output);
  }

  /// All ranks go through the distances in one order, so none waits for a peer that waits for it.
  void swap_pieces(const IoPlan::Round& round) {
    Messages sends = messages_of(writes_ ? round.for_others : round.of_block, /*sends=*/true);
    Messages receives = messages_of(writes_ ? round.of_block : round.for_others, /*sends=*/false);
    for (const auto& [distance, list] : receives) sends.try_emplace(distance);
    for (auto& [distance, out] : sends) {
      std::vector<Message>& in = receives[distance];
      out.resize(std::max(out.size(), in.size()));
      in.resize(out.size());
      for (std::size_t index = 0; index < out.size(); ++index) exchange(out[index], in[index]);
    }
  }

  const IoPlan& io_plan_;
  const BlockStep& step_;
  bool writes_;
  Copier copier_;
  /// What a load writes into this rank's shards in all. If that is much, it bypasses the cache.
  std::size_t filled_bytes_;
  std::vector<std::byte> block_;
  std::vector<std::byte> outgoing_;
  std::vector<std::byte> incoming_;
  std::vector<Span> segments_;
  std::exception_ptr failure_;
};

}  // namespace

void move_blocks(const IoPlan& io_plan, const BlockStep& step, ProgressLine& progress) {
  BlockTraffic(io_plan, step).run(/*moves=*/true, progress);
}

void process_own_blocks(const IoPlan& io_plan, const BlockStep& step, ProgressLine& progress) {
  BlockTraffic(io_plan, step).run(/*moves=*/false, progress);
}

}  // namespace meshard::detail
