#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "meshard/context.hpp"

namespace meshard::bench {

using Json = nlohmann::ordered_json;

/// The machine, the versions, and the variables that change a library's speed.
Json describe_run(const Context& context);

/// Those, as lines of comment.
void print_run(const Json& report);

double median_of(std::vector<double> times);

/// Both do nothing for an empty path. The check leaves the file as it is.
void check_writable(const std::string& path);
void write_json(const Json& report, const std::string& path);

}  // namespace meshard::bench
