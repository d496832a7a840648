#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <vector>

#include "meshard/group.hpp"

// How the ranks of a save or load tell each other what they hold.

namespace meshard::detail {

struct NoteWriter {
  NoteWriter& number(std::int64_t value) {
    bytes.append(reinterpret_cast<const char*>(&value), sizeof(value));
    return *this;
  }

  NoteWriter& text(std::string_view value) {
    number(std::ssize(value)).bytes += value;
    return *this;
  }

  NoteWriter& numbers(const std::vector<std::int64_t>& values) {
    number(std::ssize(values));
    for (const std::int64_t value : values) number(value);
    return *this;
  }

  std::string bytes;
};

/// Reads what a NoteWriter wrote, in that order.
struct NoteReader {
  std::int64_t number() {
    std::int64_t value = 0;
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(&value), sizeof(value)));
    return value;
  }

  std::string text() {
    const std::int64_t length = number();
    std::string value(rest.substr(0, length));
    rest.remove_prefix(value.size());
    return value;
  }

  std::vector<std::int64_t> numbers() {
    std::vector<std::int64_t> values(number());
    for (std::int64_t& value : values) value = number();
    return values;
  }

  std::string_view rest;
};

/// By rank of the group.
using Notes = std::map<int, std::string>;

/// Collective. Each different note once, from the first rank that has it.
Notes gather_distinct(const Group& group, const std::string& note);

/// Collective. Takes notes by receiver, and returns those for this rank by sender.
Notes swap_notes(const Group& group, const Notes& outgoing);

}  // namespace meshard::detail
