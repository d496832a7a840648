#pragma once

#include <map>

#include "simulator/streams.hpp"

// Stream capture. A graph keeps each captured call with the values of its arguments, and a launch
// makes those calls again on streams of its own. So all checks apply to each launch.

namespace meshard::sim {

using Enqueue = std::function<void(Stream&)>;

/// By stream: how much of its captured work lies before some point.
using CapturedWork = std::map<int, int>;

struct Graph {
  struct Node {
    int stream;
    Enqueue enqueue;
  };

  int origin = 0;
  std::vector<Node> nodes;
  std::map<Stream*, CapturedWork> streams;  ///< Those that are still captured.
};

/// An event's record inside a capture.
struct CapturedRecord {
  std::weak_ptr<Graph> graph;
  CapturedWork before;
  WorkPtr work;  ///< In the latest launch.
};

/// Calls `enqueue`, or keeps it for each launch if the stream is captured.
void submit(Stream& stream, const Enqueue& enqueue);

std::shared_ptr<CapturedRecord> capture_record(Stream& stream);

/// The stream joins the record's capture.
void capture_wait(Stream& stream, const std::shared_ptr<CapturedRecord>& record);

cudaError_t begin_capture(Stream& stream);
cudaError_t end_capture(Stream& stream, std::shared_ptr<Graph>& graph);

class GraphInstance {
 public:
  explicit GraphInstance(const Graph& graph);
  GraphInstance(const GraphInstance&) = delete;
  GraphInstance& operator=(const GraphInstance&) = delete;
  ~GraphInstance();

  void launch(Stream& stream);

 private:
  std::vector<Graph::Node> nodes_;
  std::map<int, Stream*> branches_;  ///< By captured stream.
};

}  // namespace meshard::sim
