#include "tensor/halo_plan.hpp"

#include <algorithm>

#include "core/bytes.hpp"
#include "layout/boxes.hpp"

namespace meshard::detail {
namespace {

kernels::Placing placing_of(const TensorState& field, const Box& box) {
  kernels::Placing placing = field.placing_of(box);
  placing.start += field.ghosts_before;
  return placing;
}

void add_entry(kernels::BoxTable& table, const Shape& shape, kernels::Placing from,
               kernels::Placing to) {
  const auto all = kernels::BoxCopy::of(shape, from, to);
  table.entries.push_back({all, all.count});
}

/// Lays the boxes of a field into a message from byte `end` on, and returns the new end.
std::size_t add_boxes(HaloPlan::Side& side, std::size_t index, const TensorState& field,
                      const std::vector<Box>& boxes, std::size_t end) {
  const DType dtype = field.memory.dtype();
  for (const Box& box : boxes) {
    const std::vector dense = strides_of(box.shape);
    const kernels::Placing packed{static_cast<std::int64_t>(elements_in(end, dtype)), dense};
    add_entry(side.pack[index], box.shape, placing_of(field, box), packed);
    add_entry(side.unpack[index], box.shape, packed, placing_of(field, box));
    end += element_count(box.shape) * size_of(dtype);
  }
  return round_up(end, kCacheLine);
}

}  // namespace

HaloPlan::Form::Form(const TensorState& field)
    : print(field.print),
      strides(field.strides),
      ghosts(field.ghosts),
      text(fmt::format("{}, and {}", field.describe_form(), describe_ghosts(ghosts))) {}

bool HaloPlan::Form::fits(const TensorState& field) const {
  return field.print == print && field.strides == strides && field.ghosts == ghosts;
}

HaloPlan::HaloPlan(Fields fields, const Members& group)
    : own_fill(fields.size()), own_add(fields.size()) {
  const int self = group.ranks[group.self];
  for (std::size_t index = 0; index < fields.size(); ++index) {
    const TensorState& field = Access::state(fields[index]);
    for (auto& [rank, boxes] : halo_of(field.distribution, field.ghosts, self)) {
      if (rank != self) {
        boxes_.try_emplace(rank, fields.size()).first->second[index] = std::move(boxes);
        continue;
      }
      for (std::size_t box = 0; box < boxes.owned.size(); ++box) {
        const kernels::Placing owned = placing_of(field, boxes.owned[box]);
        const kernels::Placing ghosts = placing_of(field, boxes.ghosts[box]);
        add_entry(own_fill[index], boxes.owned[box].shape, owned, ghosts);
        add_entry(own_add[index], boxes.owned[box].shape, ghosts, owned);
      }
    }
  }

  const bool shares_tables = fields[0].device() != Device::host;
  const Side empty{Tables(fields.size()), Tables(fields.size())};
  messages.assign(shares_tables ? 1 : boxes_.size(), {empty, empty});
  std::size_t owned_end = 0;
  std::size_t ghosts_end = 0;
  for (const auto& [rank, boxes] : boxes_) {
    Messages& tables = messages[shares_tables ? 0 : neighbors.size()];
    if (!shares_tables) owned_end = ghosts_end = 0;
    const std::size_t owned_start = owned_end;
    const std::size_t ghosts_start = ghosts_end;
    for (std::size_t index = 0; index < fields.size(); ++index) {
      const TensorState& field = Access::state(fields[index]);
      owned_end = add_boxes(tables.owned, index, field, boxes[index].owned, owned_end);
      ghosts_end = add_boxes(tables.ghosts, index, field, boxes[index].ghosts, ghosts_end);
      cell_bytes_sent += count_in(boxes[index].owned) * size_of(field.memory.dtype());
    }
    const auto member =
        static_cast<int>(std::ranges::find(group.ranks, rank) - group.ranks.begin());
    neighbors.push_back({member, owned_end - owned_start, ghosts_end - ghosts_start});
    neighbor_ranks.push_back(rank);
  }
}

void HaloPlan::find_direct_copies(Fields fields, Communicator& group) {
  const Members& members = group.members();
  Bootstrap::Texts texts;
  for (const Neighbor& neighbor : neighbors) {
    if (members.node_of[neighbor.member] != members.node_of[members.self]) continue;
    ByteWriter out;
    for (std::size_t index = 0; index < fields.size(); ++index) {
      const TensorState& field = Access::state(fields[index]);
      out.numbers(field.strides);
      for (const Box& box : boxes_.at(members.ranks[neighbor.member])[index].owned)
        out.number(placing_of(field, box).start);
    }
    texts[neighbor.member] = std::move(out.bytes);
  }
  texts = group.bootstrap().all_to_all("planning a halo exchange", texts);

  for (std::size_t number = 0; number < neighbors.size(); ++number) {
    Neighbor& neighbor = neighbors[number];
    if (!texts.contains(neighbor.member)) continue;
    ByteReader in(texts[neighbor.member]);
    Tables& direct = messages[number].direct = Tables(fields.size());
    std::size_t rows = 0;
    for (std::size_t index = 0; index < fields.size(); ++index) {
      const std::vector strides = in.numbers();
      for (const Box& box : boxes_.at(members.ranks[neighbor.member])[index].ghosts) {
        add_entry(direct[index], box.shape, {in.number(), strides},
                  placing_of(Access::state(fields[index]), box));
        rows +=
            direct[index].entries.back().all.count / direct[index].entries.back().all.row_length;
      }
    }
    // A short row would take a whole cache line from the neighbor's core, and a short message is
    // quicker than the second flag that reading needs.
    neighbor.is_worth_reading =
        rows * kCacheLine <= neighbor.received_bytes && neighbor.received_bytes >= kPage / 2;
  }
}

std::size_t HaloPlan::footprint() const {
  std::size_t lines = 0;
  const auto count = [&](const Tables& tables) {
    for (const kernels::BoxTable& table : tables) {
      // As if the elements had 8 bytes, which is near enough.
      for (const auto& [box, step] : table.entries)
        lines += box.count / box.row_length * ceil_div(box.row_length, 8);
    }
  };
  for (const Messages& each : messages) count(each.owned.pack);
  count(own_fill);
  return lines * kCacheLine;
}

// The two ends of a box have other strides, so a step depends on its count alone. What is added to
// this rank's own elements stays whole, so that the order of the additions is that of a GPU.
void HaloPlan::cut_into(std::size_t pieces) {
  const auto cut = [&](Tables& tables) {
    for (kernels::BoxTable& table : tables) {
      for (auto& [box, step] : table.entries)
        step = round_up(ceil_div(box.count, pieces), kCacheLine);
    }
  };
  for (Messages& each : messages) {
    for (Tables* tables : {&each.owned.pack, &each.ghosts.pack, &each.ghosts.unpack}) cut(*tables);
  }
  cut(own_fill);
}

}  // namespace meshard::detail
