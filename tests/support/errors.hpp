#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <initializer_list>
#include <string>
#include <string_view>

#include "meshard/error.hpp"

namespace meshard::test {

/// Whether the text holds each of the parts.
testing::AssertionResult mentions(std::string_view text, std::initializer_list<std::string> parts);

/// Whether the action throws an Error with this code, whose message holds each of the parts.
testing::AssertionResult fails(ErrorCode code, std::initializer_list<std::string> parts,
                               const std::function<void()>& action);

inline testing::AssertionResult refused(std::initializer_list<std::string> parts,
                                        const std::function<void()>& action) {
  return fails(ErrorCode::invalid_argument, parts, action);
}

}  // namespace meshard::test
