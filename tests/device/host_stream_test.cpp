#include <gtest/gtest.h>

#include <atomic>
#include <future>
#include <numeric>

#include "device/host/host_device.hpp"
#include "kernels/launch.hpp"
#include "support/errors.hpp"

namespace meshard::test {
namespace {

using detail::HostStream;
using detail::Poller;
using detail::Progress;

/// Is done when its function returns true.
class Step final : public detail::Task {
 public:
  explicit Step(std::function<bool(Poller)> body) : body_(std::move(body)) {}
  Progress poll(Poller poller) override {
    return body_(poller) ? Progress::done : Progress::blocked;
  }

 private:
  std::function<bool(Poller)> body_;
};

class HostStreams : public testing::Test {
 protected:
  void use_progress_thread() { device.engine().configure({.progress_thread = true}); }

  std::shared_ptr<detail::DeviceStream> make_stream(const std::string& name) {
    return device.make_stream(name, Priority::normal);
  }

  static void enqueue(detail::DeviceStream& stream, std::function<bool(Poller)> body) {
    HostStream::of(stream).submit(Step(std::move(body)));
  }

  /// Adds the letter to `order` once `gate` is open.
  void note(detail::DeviceStream& stream, char letter, const bool* gate = nullptr) {
    enqueue(stream, [this, letter, gate](Poller /*poller*/) {
      if (gate != nullptr && !*gate) return false;
      order += letter;
      return true;
    });
  }

  detail::HostDevice device;
  std::shared_ptr<detail::DeviceEvent> event = device.make_event();
  std::string order;
};

TEST_F(HostStreams, AWaitBindsToTheRecordBeforeIt) {
  const auto first = make_stream("first");
  const auto second = make_stream("second");
  bool early = false;
  bool late = false;
  EXPECT_TRUE(event->reached());
  note(*first, 'a', &early);
  first->record(*event);
  second->wait(*event);
  note(*second, 'b');
  note(*first, 'c', &late);
  first->record(*event);

  for (int poll = 0; poll < 5; ++poll) EXPECT_FALSE(event->reached());
  EXPECT_EQ(order, "");
  early = true;
  second->synchronize();
  EXPECT_EQ(order, "ab");
  late = true;
  event->synchronize();
  EXPECT_EQ(order, "abc");
}

TEST_F(HostStreams, ABlockingCallDoesItsOwnWorkAndAdvancesTheStreams) {
  const auto side = make_stream("side");
  note(*side, 'a');
  enqueue(device.caller_stream(), [&, self = std::this_thread::get_id()](Poller poller) {
    EXPECT_EQ(poller, Poller::caller);
    EXPECT_EQ(std::this_thread::get_id(), self);
    return order == "a";
  });
}

TEST_F(HostStreams, TheProgressThreadFinishesWhatIsLeftBehind) {
  use_progress_thread();
  const auto side = make_stream("side");
  for (int round = 0; round < 200; ++round) {
    std::promise<Poller> ran;
    enqueue(*side, [&ran, polls = 0](Poller poller) mutable {
      if (++polls < 3) return false;
      ran.set_value(poller);
      return true;
    });
    ASSERT_EQ(ran.get_future().get(), Poller::background);
    side->synchronize();
  }
}

TEST_F(HostStreams, AfterAnExceptionTheProgressThreadRestsUntilTheNextCall) {
  use_progress_thread();
  const auto side = make_stream("side");
  std::atomic<bool> open = false;
  std::promise<void> ran;
  enqueue(*side, [&](Poller /*poller*/) { return open && (ran.set_value(), true); });
  EXPECT_TRUE(fails(ErrorCode::io, {"the cause"}, [&] {
    enqueue(device.caller_stream(),
            [](Poller /*poller*/) -> bool { throw Error(ErrorCode::io, "the cause"); });
  }));
  open = true;
  const std::future<void> done = ran.get_future();
  EXPECT_EQ(done.wait_for(std::chrono::milliseconds(30)), std::future_status::timeout);
  side->record(*event);
  done.wait();
  side->synchronize();
}

TEST_F(HostStreams, AnErrorDropsTheRestAndReachesWaiters) {
  const auto failing = make_stream("failing");
  const auto waiting = make_stream("waiting");
  const auto before = device.make_event();
  note(*failing, 'a');
  failing->record(*before);
  enqueue(*failing, [](Poller /*poller*/) -> bool { throw Error(ErrorCode::io, "the cause"); });
  note(*failing, 'b');
  failing->record(*event);
  waiting->wait(*event);
  note(*waiting, 'c');

  EXPECT_TRUE(fails(ErrorCode::io, {"the cause"}, [&] { waiting->synchronize(); }));
  EXPECT_TRUE(fails(ErrorCode::io, {"the cause"}, [&] { event->synchronize(); }));
  EXPECT_TRUE(fails(ErrorCode::io, {"the cause"}, [&] { note(*failing, 'd'); }));
  EXPECT_TRUE(before->reached());
  EXPECT_EQ(order, "a");
}

TEST_F(HostStreams, AWaitThatIsBrokenOffLeavesNoWorkRunning) {
  device.engine().configure({.while_waiting = [] { throw Error(ErrorCode::peer_failed, "news"); }});
  const auto side = make_stream("side");
  bool open = false;
  note(*side, 'a', &open);
  EXPECT_TRUE(fails(ErrorCode::peer_failed, {"news"}, [&] { side->synchronize(); }));
  open = true;
  EXPECT_TRUE(fails(ErrorCode::peer_failed, {"news"}, [&] { side->synchronize(); }));
  EXPECT_EQ(order, "");
}

TEST_F(HostStreams, PollsCheckForFailuresAtMostOnceAMillisecond) {
  int checks = 0;
  device.engine().configure({.while_waiting = [&] { ++checks; }});
  const auto side = make_stream("side");
  bool open = false;
  note(*side, 'a', &open);
  side->record(*event);
  const detail::Clock::time_point start = detail::Clock::now();
  while (checks < 5) EXPECT_FALSE(event->reached());
  EXPECT_GE(detail::Clock::now() - start, std::chrono::milliseconds(4));
  open = true;
  side->synchronize();
}

TEST_F(HostStreams, TheDestructorWaitsUnlessUnwinding) {
  note(*make_stream("waited for"), 'a');
  EXPECT_TRUE(fails(ErrorCode::io, {"unwinding"}, [&] {
    const auto stream = make_stream("doomed");
    note(*stream, 'b');
    stream->record(*event);
    throw Error(ErrorCode::io, "unwinding");
  }));
  EXPECT_EQ(order, "a");
  EXPECT_TRUE(fails(ErrorCode::cancelled, {"stream \"doomed\""}, [&] { event->synchronize(); }));
}

TEST_F(HostStreams, KernelsRunInPiecesAndInOrder) {
  const auto side = make_stream("side");
  std::vector<double> wide(200'001);
  std::iota(wide.begin(), wide.end(), 0);
  std::vector<float> narrow(wide.size());
  std::vector<double> workspace(kernels::kNormWorkspace);
  const kernels::Launcher& launcher = kernels::host_launcher();
  launcher.cast(*side, wide, narrow);
  launcher.measure(*side, std::array{View(narrow).slice(3, 199'998), View(narrow).slice(0, 2)},
                   Norm::two, workspace);
  launcher.zero(*side, wide);
  side->synchronize();
  EXPECT_EQ(workspace[0], (200'000.0 * 200'001 * 400'001 / 6) - 4);
  EXPECT_EQ(wide, std::vector<double>(wide.size()));
}

TEST(Deadline, CountsOnlyTimeThatWasPolled) {
  detail::Deadline deadline(std::chrono::milliseconds(8));
  EXPECT_FALSE(deadline.expired());
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  EXPECT_FALSE(deadline.expired());
  while (!deadline.expired()) std::this_thread::yield();
  deadline.restart();
  EXPECT_FALSE(deadline.expired());
}

}  // namespace
}  // namespace meshard::test
