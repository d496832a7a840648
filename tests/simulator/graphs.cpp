#include "simulator/graphs.hpp"

#include <algorithm>

namespace meshard::sim {

void submit(Stream& stream, const Enqueue& enqueue) {
  if (!stream.capture) {
    enqueue(stream);
    return;
  }
  stream.capture->nodes.push_back({stream.number, enqueue});
  ++stream.capture->streams[&stream][stream.number];
}

std::shared_ptr<CapturedRecord> capture_record(Stream& stream) {
  auto record = std::make_shared<CapturedRecord>(
      CapturedRecord{stream.capture, stream.capture->streams[&stream], nullptr});
  stream.capture->nodes.push_back({stream.number, [record](Stream& branch) {
                                     record->work = enqueue(branch, "a record", {}, nullptr);
                                   }});
  return record;
}

void capture_wait(Stream& stream, const std::shared_ptr<CapturedRecord>& record) {
  const std::shared_ptr<Graph> graph = record->graph.lock();
  if (!require(graph && !graph->streams.empty() && stream.number != 0,
               "a stream outside a capture waits for an event that was recorded in it")) {
    return;
  }
  stream.capture = graph;
  CapturedWork& before = graph->streams[&stream];
  for (const auto& [other, count] : record->before) before[other] = std::max(before[other], count);
  graph->nodes.push_back({stream.number, [record](Stream& branch) {
                            enqueue(branch, "a wait", {}, nullptr, record->work);
                          }});
}

cudaError_t begin_capture(Stream& stream) {
  if (stream.number == 0 || stream.capture) return cudaErrorStreamCaptureUnsupported;
  stream.capture = std::make_shared<Graph>(Graph{stream.number, {}, {{&stream, {}}}});
  return cudaSuccess;
}

cudaError_t end_capture(Stream& stream, std::shared_ptr<Graph>& graph) {
  if (!stream.capture || stream.capture->origin != stream.number)
    return cudaErrorStreamCaptureUnmatched;
  graph = stream.capture;
  CapturedWork joined = graph->streams[&stream];
  bool has_joined_all = true;
  for (auto& [each, before] : std::exchange(graph->streams, {})) {
    each->capture.reset();
    has_joined_all = has_joined_all && joined[each->number] == before[each->number];
  }
  if (has_joined_all) return cudaSuccess;
  graph.reset();
  return cudaErrorStreamCaptureUnjoined;
}

GraphInstance::GraphInstance(const Graph& graph) : nodes_(graph.nodes) {
  for (const Graph::Node& node : nodes_) {
    if (!branches_.contains(node.stream))
      branches_[node.stream] = &stream_of(make_stream(/*blocking=*/false, 0));
  }
  ++state().counts.live_graphs;
}

GraphInstance::~GraphInstance() {
  for (const auto& [captured, branch] : branches_) branch->alive = false;
  --state().counts.live_graphs;
}

void GraphInstance::launch(Stream& stream) {
  const WorkPtr start = enqueue(stream, "a graph's start", {}, nullptr);
  for (const auto& [captured, branch] : branches_) enqueue(*branch, "a wait", {}, nullptr, start);
  for (const Graph::Node& node : nodes_) node.enqueue(*branches_.at(node.stream));
  for (const auto& [captured, branch] : branches_)
    enqueue(stream, "a graph's end", {}, nullptr, branch->last);
}

}  // namespace meshard::sim
