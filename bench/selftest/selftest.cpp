#include "selftest.hpp"

#include "../collectives/pattern.hpp"
#include "../facts.hpp"
#include "../flags.hpp"
#include "binding.hpp"
#include "core/deadline.hpp"
#include "core/machine.hpp"
#include "core/text.hpp"
#include "links.hpp"

namespace meshard::bench {
namespace {

// One that rides with its note, one that is staged, and one that is lent or goes in chunks.
constexpr std::array<std::size_t, 3> kCheckedElementsEach = {1, 1000, 100'000};
constexpr std::size_t kMostCheckedBytes = std::size_t{16} << 20;

class Selftest {
 public:
  explicit Selftest(const Context& context) : context_(context), world_(context.world()) {}

  void run() {
    const detail::Clock::time_point start = detail::Clock::now();
    if (context_.rank() == 0) print_run(describe_run(context_));
    const std::vector<std::string> hosts = gather_texts(world_, detail::host_name());
    report("binding", "looked at " + detail::counted(context_.size(), "rank"),
           binding_warnings(gather_bindings(context_, hosts)));
    // Before the collectives, in which a dead link would hold up all ranks.
    const LinkSurvey survey = survey_links(context_, hosts);
    report("links", describe_survey(survey), link_warnings(survey));
    check_collectives();
    say(fmt::format("passed in {:.1f} s, with {}",
                    detail::Seconds(detail::Clock::now() - start).count(),
                    detail::counted(warnings_, "warning")));
  }

 private:
  void say(const std::string& line) const {
    if (context_.rank() != 0) return;
    fmt::print("{}\n", line);
    std::fflush(stdout);
  }

  void report(std::string_view part, std::string_view result,
              const std::vector<std::string>& warnings = {}) {
    say(fmt::format("{:18}{}", part, result));
    for (const std::string& warning : warnings) say("warning: " + warning);
    warnings_ += warnings.size();
  }

  void check_collectives() {
    const std::size_t longest = longest_bytes() / 2;
    const std::array buffers = {
        std::array{context_.allocate(longest, DType::f32), context_.allocate(longest, DType::f32)},
        std::array{world_.allocate(longest, DType::f32), world_.allocate(longest, DType::f32)}};
    for (const Collective collective : public_collectives()) {
      for (const auto& [input, output] : buffers) {
        check({.collective = collective}, input, output);
        if (!is_pairwise(collective)) {
          check({.collective = collective, .dtype = DType::bf16, .root = context_.size() - 1},
                input, output);
        }
      }
      report(name_of(collective), "ok");
    }
  }

  [[nodiscard]] std::size_t bytes_for(std::size_t elements_each) const {
    const std::size_t one_each = sizeof(float) * context_.size();
    return std::max(one_each, std::min(elements_each * one_each, kMostCheckedBytes));
  }
  [[nodiscard]] std::size_t longest_bytes() const { return bytes_for(kCheckedElementsEach.back()); }

  void check(const Options& options, View input_room, View output_room) {
    Pattern pattern(options, context_.rank(), context_.size());
    for (const std::size_t elements_each : kCheckedElementsEach) {
      const Job job(options, bytes_for(elements_each), context_.rank(), context_.size());
      const View input(input_room.data(), job.input_count, options.dtype, input_room.device());
      const View output = output_room.slice(0, job.output_count);
      pattern.fill(input, ++turn_);
      job.run(world_, input, output);
      if (const std::size_t wrong = pattern.check(job, output, turn_); wrong > 0) {
        throw std::runtime_error(fmt::format("{} of {} gave {} on host {}", name_of(job.collective),
                                             detail::describe_bytes(job.bytes),
                                             detail::counted(wrong, "wrong element"),
                                             detail::host_name()));
      }
    }
    // "ok" is said only when all ranks have looked.
    world_.barrier();
  }

  const Context& context_;
  Group world_;
  std::size_t warnings_ = 0;
  std::size_t turn_ = 0;
};

}  // namespace

void run_selftest(const Context& context, int argc, char** argv) {
  CLI::App app(
      "Checks a cluster: the ranks' binding, the links between nodes, and each collective.",
      "meshard-bench selftest");
  std::string device;
  app.add_option("--device", device, "Where the buffers lie [host]")
      ->check(CLI::IsMember({"host", "cuda"}));
  if (parse_flags(app, argc, argv, context)) Selftest(context).run();
}

}  // namespace meshard::bench
