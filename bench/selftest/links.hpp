#pragma once

#include <string>
#include <vector>

#include "meshard/context.hpp"

namespace meshard::bench {

/// Between the first ranks of two nodes.
struct NodeLink {
  int first = 0;
  int second = 0;
  double microseconds = 0;        ///< One way, for a short message.
  double gigabytes_a_second = 0;  ///< Each way, with both in use.
};

struct LinkSurvey {
  std::vector<std::string> hosts;  ///< By node.
  std::vector<NodeLink> links;
};

/// Whom a node meets in a round, or itself if no one. All pairs meet in the first
/// `rounds_among(nodes)`.
int partner_in_round(int node, int round, int nodes);
inline int rounds_among(int nodes) { return nodes - 1 + (nodes % 2); }

/// Collective. Times the links and checks what they carry, for 20 seconds at most. `hosts` is by
/// rank, and only rank 0 has it and gets the survey.
LinkSurvey survey_links(const Context& context, const std::vector<std::string>& hosts);

std::string describe_survey(const LinkSurvey& survey);

/// Of links that are far slower than most, or were not reached.
std::vector<std::string> link_warnings(const LinkSurvey& survey);

}  // namespace meshard::bench
