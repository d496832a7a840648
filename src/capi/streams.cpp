#include "capi/handles.hpp"
#include "comm/api/cuda_streams.hpp"

using namespace meshard;
using namespace meshard::capi;

meshard_status meshard_stream_create(const meshard_context* context, const char* name,
                                     const meshard_stream_options* options,
                                     meshard_stream** stream) {
  return guarded([&] {
    const meshard_stream_options given = completed(options, MESHARD_STREAM_OPTIONS_INIT);
    const StreamOptions chosen = {
        .priority = given.high_priority != 0 ? Priority::high : Priority::normal,
        .device = device_or_default(given.device)};
    hand_out(stream, "stream", [&] {
      return meshard_stream{NEEDED(context)->context->make_stream(NEEDED(name), chosen)};
    });
  });
}

meshard_status meshard_stream_wrap_cuda(const meshard_context* context, void* cuda_stream,
                                        const char* name, meshard_stream** stream) {
  return guarded([&] {
    hand_out(stream, "stream", [&] {
      return meshard_stream{
          detail::wrap_cuda_stream(*NEEDED(context)->context, cuda_stream, NEEDED(name))};
    });
  });
}

meshard_status meshard_stream_native_cuda(const meshard_stream* stream, void** cuda_stream) {
  return guarded(
      [&] { *NEEDED(cuda_stream) = detail::native_cuda_stream(NEEDED(stream)->stream); });
}

void meshard_stream_destroy(meshard_stream* stream) { delete stream; }

meshard_status meshard_stream_record(const meshard_stream* stream, const meshard_event* event) {
  return guarded([&] { NEEDED(stream)->stream.record(NEEDED(event)->event); });
}

meshard_status meshard_stream_wait(const meshard_stream* stream, const meshard_event* event) {
  return guarded([&] { NEEDED(stream)->stream.wait(NEEDED(event)->event); });
}

meshard_status meshard_stream_synchronize(const meshard_stream* stream) {
  return guarded([&] { NEEDED(stream)->stream.synchronize(); });
}

meshard_status meshard_stream_cancel(const meshard_stream* stream) {
  return guarded([&] { NEEDED(stream)->stream.cancel(); });
}

meshard_status meshard_event_create(const meshard_context* context,
                                    const meshard_event_options* options, meshard_event** event) {
  return guarded([&] {
    const meshard_event_options given = completed(options, MESHARD_EVENT_OPTIONS_INIT);
    hand_out(event, "event", [&] {
      return meshard_event{
          NEEDED(context)->context->make_event({.device = device_or_default(given.device)})};
    });
  });
}

void meshard_event_destroy(meshard_event* event) { delete event; }

meshard_status meshard_event_reached(const meshard_event* event, int* reached) {
  return guarded([&] { *NEEDED(reached) = NEEDED(event)->event.reached() ? 1 : 0; });
}

meshard_status meshard_event_synchronize(const meshard_event* event) {
  return guarded([&] { NEEDED(event)->event.synchronize(); });
}

meshard_status meshard_graph_capture(const meshard_context* context, const meshard_stream* stream,
                                     const char* name, meshard_capture_function work, void* user,
                                     meshard_graph** graph) {
  return guarded([&] {
    const meshard_capture_function function = NEEDED(work);
    hand_out(graph, "graph", [&] {
      return meshard_graph{NEEDED(context)->context->capture(
          NEEDED(stream)->stream, NEEDED(name),
          [&] { run_callback("the function to capture", [&] { return function(user); }); })};
    });
  });
}

meshard_status meshard_graph_launch(const meshard_graph* graph) {
  return guarded([&] { NEEDED(graph)->graph.launch(); });
}

void meshard_graph_destroy(meshard_graph* graph) { delete graph; }
