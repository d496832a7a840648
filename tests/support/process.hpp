#pragma once

#include <gtest/gtest.h>

#include <initializer_list>
#include <string>
#include <vector>

namespace meshard::test {

using Arguments = std::vector<std::string>;

Arguments operator+(Arguments first, const Arguments& second);

struct Outcome {
  int status = 0;  ///< 128 and more for a signal.
  std::string out;
  std::string err;
};

/// Runs a program without a shell, and with `NAME=value` settings added to the environment.
Outcome execute(const Arguments& command, const Arguments& settings = {});

/// The same under mpirun.
Outcome launch(int ranks, const Arguments& command, const Arguments& settings = {});

/// Whether the job ended with status 1 and exactly one "error:" line, which holds the parts.
testing::AssertionResult ends_in_one_error(const Outcome& outcome,
                                           std::initializer_list<std::string> parts);

/// The lines of a text that start with the prefix.
std::vector<std::string> lines_starting(const std::string& text, const std::string& prefix);

}  // namespace meshard::test
