#include "checkpoint/notes.hpp"

#include <numeric>
#include <set>

#include "checkpoint/files/checksum.hpp"
#include "comm/group_state.hpp"
#include "core/access.hpp"

namespace meshard::detail {
namespace {

View view_of(std::string& text) { return {text.data(), text.size(), DType::u8}; }

std::string room_for(const std::vector<std::size_t>& sizes) {
  std::string room(std::accumulate(sizes.begin(), sizes.end(), std::size_t{0}), '\0');
  return room;
}

Notes cut_up(std::string_view all, const std::vector<std::size_t>& sizes) {
  Notes notes;
  for (int rank = 0; rank < std::ssize(sizes); all.remove_prefix(sizes[rank++])) {
    if (sizes[rank] > 0) notes[rank] = all.substr(0, sizes[rank]);
  }
  return notes;
}

}  // namespace

Notes gather_distinct(const Group& group, const std::string& note) {
  constexpr std::string_view kListing = "listing a state's names";
  SetupChannel& setup = Access::state(group).setup();
  const std::vector prints = setup.gather(kListing, checksum_of(note));
  std::vector<std::size_t> sizes = setup.gather(kListing, note.size());
  std::set<std::uint64_t> seen;
  for (std::size_t rank = 0; rank < sizes.size(); ++rank) {
    if (!seen.insert(prints[rank]).second) sizes[rank] = 0;
  }
  std::string all = room_for(sizes);
  group.all_gather_v({note.data(), sizes[group.rank()], DType::u8}, view_of(all), sizes);
  return cut_up(all, sizes);
}

Notes swap_notes(const Group& group, const Notes& outgoing) {
  std::vector<std::size_t> sent(group.size());
  std::string input;
  for (const auto& [rank, note] : outgoing) {
    sent[rank] = note.size();
    input += note;
  }
  std::vector<std::size_t> received(group.size());
  group.all_to_all(sent, received);
  std::string output = room_for(received);
  group.all_to_all_v(view_of(input), view_of(output), sent, received);
  return cut_up(output, received);
}

}  // namespace meshard::detail
