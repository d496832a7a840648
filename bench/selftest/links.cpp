#include "links.hpp"

#include <algorithm>
#include <map>
#include <numeric>

#include "../facts.hpp"
#include "core/deadline.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"
#include "meshard/meshard.hpp"

namespace meshard::bench {
namespace {

constexpr detail::Seconds kTimeForLinks{20};
constexpr std::size_t kLinkWords = std::size_t{1} << 20;
constexpr std::size_t kMostLinksNamed = 10;

/// One rank's end of its links.
class LinkProbe {
 public:
  explicit LinkProbe(const Context& context)
      : world_(context.world()),
        words_(context.local_rank() == 0 ? kLinkWords : 0),
        sent_(context.allocate(words_.size(), DType::u32)),
        received_(context.allocate(words_.size(), DType::u32)) {
    std::iota(words_.begin(), words_.end(), first_word_of(context.rank()));
    cast(words_, sent_);
  }

  /// Its microseconds and its gigabytes a second.
  std::array<double, 2> measure(int peer) {
    const double short_seconds = quickest_exchange(peer, 1, 30);
    const double long_seconds = quickest_exchange(peer, kLinkWords, 4);
    cast(received_, words_);
    std::uint32_t expected = first_word_of(peer);
    if (!std::ranges::all_of(words_, [&](std::uint32_t word) { return word == expected++; })) {
      throw std::runtime_error(fmt::format("the data from rank {} arrived damaged on host {}", peer,
                                           detail::host_name()));
    }
    return {short_seconds * 1e6, static_cast<double>(sent_.view().bytes()) / long_seconds / 1e9};
  }

 private:
  static std::uint32_t first_word_of(int rank) { return 0x9E3779B9U * (rank + 1U); }

  /// A trial is several in a row, since one alone may find its message already there.
  [[nodiscard]] double quickest_exchange(int peer, std::size_t words, int trials) const {
    const int in_a_row = words == 1 ? 4 : 1;
    detail::Seconds quickest = detail::Seconds::max();
    for (int trial = 0; trial < trials; ++trial) {
      const detail::Clock::time_point start = detail::Clock::now();
      for (int turn = 0; turn < in_a_row; ++turn) {
        world_.exchange(sent_.view().slice(0, words), peer, received_.view().slice(0, words), peer);
      }
      quickest = std::min<detail::Seconds>(quickest, detail::Clock::now() - start);
    }
    return quickest.count() / in_a_row;
  }

  Group world_;
  std::vector<std::uint32_t> words_;
  Buffer sent_;
  Buffer received_;
};

std::vector<int> first_ranks(const Context& context) {
  std::vector<int> firsts;
  for (int rank = 0; rank < context.size(); ++rank) {
    if (context.node_of(rank) == std::ssize(firsts)) firsts.push_back(rank);
  }
  return firsts;
}

double median_link(const LinkSurvey& survey, double NodeLink::* figure) {
  std::vector<double> figures;
  figures.reserve(survey.links.size());
  for (const NodeLink& link : survey.links) figures.push_back(link.*figure);
  return median_of(std::move(figures));
}

std::size_t pairs_among(std::size_t nodes) { return nodes * (nodes - 1) / 2; }

}  // namespace

// A tournament: one node stays put, and the others go round a circle.
int partner_in_round(int node, int round, int nodes) {
  const int circle = rounds_among(nodes);
  if (node == circle) return round;
  if (node == round) return circle < nodes ? circle : node;
  return ((2 * round) + circle - node) % circle;
}

LinkSurvey survey_links(const Context& context, const std::vector<std::string>& hosts) {
  const std::vector<int> firsts = first_ranks(context);
  const int nodes = context.node_count();
  const int node = context.node_of(context.rank());
  const Group world = context.world();
  LinkSurvey survey;
  for (int each = 0; each < nodes && context.rank() == 0; ++each) {
    survey.hosts.push_back(hosts[firsts[each]]);
  }
  LinkProbe probe(context);
  const detail::Clock::time_point start = detail::Clock::now();
  std::vector<double> all(context.rank() == 0 ? 2 * context.size() : 0);
  for (int round = 0, goes_on = 1; round < rounds_among(nodes) && goes_on != 0; ++round) {
    const int partner = partner_in_round(node, round, nodes);
    std::array<double, 2> own{};
    if (context.local_rank() == 0 && partner != node) own = probe.measure(firsts[partner]);
    world.gather(own, all, 0);
    for (int first = 0; first < std::ssize(survey.hosts); ++first) {
      const int second = partner_in_round(first, round, nodes);
      const std::size_t at = std::size_t{2} * firsts[first];
      if (first < second) survey.links.push_back({first, second, all[at], all[at + 1]});
    }
    goes_on = detail::Clock::now() - start < kTimeForLinks ? 1 : 0;
    world.broadcast({&goes_on, 1}, {&goes_on, 1}, 0);
  }
  return survey;
}

std::string describe_survey(const LinkSurvey& survey) {
  if (survey.links.empty()) return "none, since there is one node";
  return fmt::format(
      "{} between {} nodes carried their data; the median takes {:.1f} us, and {:.2f} GB/s",
      survey.links.size(), survey.hosts.size(), median_link(survey, &NodeLink::microseconds),
      median_link(survey, &NodeLink::gigabytes_a_second));
}

std::vector<std::string> link_warnings(const LinkSurvey& survey) {
  if (survey.links.empty()) return {};
  // A switch more on the way adds a few microseconds.
  const double slow = (3 * median_link(survey, &NodeLink::microseconds)) + 5;
  const double narrow = median_link(survey, &NodeLink::gigabytes_a_second) / 2;
  std::vector<std::string> warnings;
  std::map<int, std::size_t> poor_links_of;
  std::size_t poor = 0;
  for (const auto& [first, second, microseconds, gigabytes] : survey.links) {
    if (microseconds <= slow && gigabytes >= narrow) continue;
    ++poor_links_of[first];
    ++poor_links_of[second];
    if (++poor > kMostLinksNamed) continue;
    warnings.push_back(fmt::format(
        "the link between nodes {} (host {}) and {} (host {}) is slow: {:.1f} us, and {:.2f} GB/s",
        first, survey.hosts[first], second, survey.hosts[second], microseconds, gigabytes));
  }
  if (poor > 1) {
    const auto [worst, count] =
        *std::ranges::max_element(poor_links_of, {}, [](const auto& each) { return each.second; });
    warnings.push_back(fmt::format("{} links are slow, and node {} (host {}) has {} of them", poor,
                                   worst, survey.hosts[worst], count));
  }
  if (const std::size_t all = pairs_among(survey.hosts.size()); survey.links.size() < all) {
    warnings.push_back(fmt::format("there was time for only {} of the {} links; try fewer nodes",
                                   survey.links.size(), all));
  }
  return warnings;
}

}  // namespace meshard::bench
