#include "meshard/graph.hpp"

#include "comm/api/captured_calls.hpp"
#include "comm/api/context_state.hpp"
#include "core/access.hpp"
#include "meshard/context.hpp"

namespace meshard {

using detail::Access;
using detail::Capture;
using detail::CapturedCalls;

class detail::GraphState {
 public:
  GraphState(RankState& rank, const std::shared_ptr<DeviceStream>& stream,
             const std::function<void()>& work, const std::string& name)
      : rank_(rank.share()), subject_(fmt::format("a launch of graph \"{}\"", name)) {
    stream->refuse_capture("Context::capture");
    rank.gpu_requests()->launch_held();
    try {
      capture_ = rank.gpu()->capture(stream, work);
    } catch (const Error&) {
      if (rank.gpu()->failure() != nullptr) rank.engine().mark_failure_thrown();
      throw;
    }
  }

  void launch() {
    rank_->check_running();
    CapturedCalls& calls = CapturedCalls::of(*capture_);
    try {
      capture_->stream().refuse_capture("Graph::launch");
      capture_->run(&Capture::Hooks::check);
    } catch (const Error& error) {
      if (error.code() != ErrorCode::misuse) throw;
      const Error refusal = prefixed(subject_, error);
      calls.announce_refusal(refusal);
      throw Error(refusal);
    }
    rank_->gpu_requests()->launch_held();
    capture_->run(&Capture::Hooks::before_launch);
    rank_->gpu()->launch_graph(*capture_, calls.replay(subject_));
    capture_->run(&Capture::Hooks::after_launch);
  }

 private:
  std::shared_ptr<RankState> rank_;
  std::string subject_;
  std::unique_ptr<Capture> capture_;
};

Graph Context::capture(const Stream& stream, const std::string& name,
                       const std::function<void()>& work) const {
  detail::RankState& rank = state_->rank();
  rank.check_running();
  if (stream.device() != Device::cuda) {
    detail::refuse("stream \"{}\" is a host stream, but a CUDA graph holds a GPU's work",
                   stream.name());
  }
  if (!rank.device(Device::cuda).owns(Access::state(stream)))
    detail::refuse("stream \"{}\" comes from another context", stream.name());
  if (!work) detail::refuse("the function to capture is empty");
  return Access::make<Graph>(
      std::make_shared<detail::GraphState>(rank, Access::pointer(stream), work, name));
}

void Graph::launch() const { Access::state(*this).launch(); }

}  // namespace meshard
